"""What is checked before a tracked run, what the trackers are told, and what a local MLflow store then holds."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import rollmq
from rollmq._api import training
from rollmq._monitor.curves import scalars
from rollmq._monitor.trackers import tracking
from rollmq._monitor.trackers.messages import End, Point, Reply, Start
from rollmq._monitor.trackers.mlflow_run import MlflowRun
from rollmq._monitor.trackers.process import relay
from rollmq._monitor.trackers.wandb_run import SentSteps
from rollmq.schemas.settings import TrainSettings
from support.envs.single_agent import Counter
from support.paths import FIXTURES
from support.training import metrics

SMALL = {"envs": 2, "horizon": 8, "iterations": 2, "out": "run"}


@pytest.fixture
def links(monkeypatch):
    """The links that were made. Each notes what it is told, and has no process."""
    made = []

    def link(start):
        points, ends = [], []
        made.append(SimpleNamespace(start=start, points=points, ends=ends))
        return SimpleNamespace(send=points.append, end=ends.append, exchange=lambda: False, close=lambda: None)

    monkeypatch.setattr(tracking, "Link", link)
    return made


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wandb": "team/project"}, "WANDB_ENTITY"),
        ({"wandb": ""}, "--wandb is empty"),
        ({"mlflow": "localhost:5000"}, "scheme that MLflow knows"),
        ({"mlflow": "me:hunter2@localhost"}, "scheme that MLflow knows"),
        ({"mlflow": "http://me:hunter2@localhost:port"}, "not a valid URL"),
        ({"mlflow": "http://me:hunter2/x@localhost"}, "not a valid URL"),
        ({"mlflow": "http:localhost"}, "not a valid URL"),
        ({"mlflow": "mlruns"}, "names a folder.*sqlite:///"),
        ({"mlflow": "sqlite://store.db"}, "three slashes"),
        ({"mlflow": "sqlite:///"}, "names no file"),
        ({"mlflow": "sqlite:///notes"}, "not an SQLite database"),
        ({"mlflow": "sqlite:///notes/store.db"}, "Cannot write"),
    ],
)
def test_bad_destinations_are_refused_before_anything_starts(settings, message):
    Path("notes").write_text("mine")
    with pytest.raises(rollmq.Error, match=message) as raised:
        rollmq.iterate("CartPole-v1", **SMALL, **settings)
    assert "hunter2" not in str(raised.value) and os.listdir() == ["notes"]


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_a_missing_extra_is_named_even_beside_a_folder_of_its_name(tracker, monkeypatch):
    rollmq.iterate("CartPole-v1", **SMALL)  # which imports all else
    Path(tracker).mkdir()
    monkeypatch.setattr(sys, "path", [os.getcwd()])
    monkeypatch.delitem(sys.modules, tracker, raising=False)
    with pytest.raises(rollmq.Error, match=rf'pip install ".\[{tracker}\]"'):
        rollmq.iterate("CartPole-v1", **SMALL, **{tracker: "p" if tracker == "wandb" else "sqlite:///store.db"})


def test_no_password_is_stored_or_tracked_and_a_resume_asks_for_it(links):
    def env(**_):
        return Counter()

    uri = "http://me:hunter2@127.0.0.1:1"
    secrets = {"db": ["redis://:hunter3@127.0.0.1"], "api_key": "hunter3", "token": 4}
    rollmq.train(env, mlflow=uri, env_args=secrets, **SMALL)
    (link,) = links
    assert link.start.destination == uri and "hunter" not in json.dumps(link.start.settings)
    assert link.start.settings["env_args"] == {"db": ["redis://***@127.0.0.1"], "api_key": "***", "token": 4}
    assert not [file for file in Path("run").iterdir() if b"hunter2" in file.read_bytes()]
    with pytest.raises(rollmq.Error, match="Add --mlflow URI"):
        rollmq.train(env, resume=True, out="run", iterations=3)
    assert rollmq.train(env, resume=True, out="run", iterations=3, mlflow="").iterations == 3 and len(links) == 1


def test_a_resume_from_elsewhere_has_the_same_id_and_store(links, monkeypatch):
    folder = Path.cwd()
    rollmq.train("CartPole-v1", mlflow="sqlite:///store.db", **SMALL)
    monkeypatch.chdir("run")
    rollmq.train(resume=True, out=".", iterations=3)
    rollmq.train("CartPole-v1", mlflow="sqlite:///store.db", **SMALL)
    first, resumed, other = (link.start for link in links)
    assert first.destination == resumed.destination == f"sqlite:///{folder}/store.db"
    assert first.id == resumed.id != other.id and [link.start.resumed for link in links] == [False, True, False]
    sent = [(point.steps, point.values["value_loss"]) for link in links[:2] for point in link.points]
    assert sent == [(line["steps"], line["value_loss"]) for line in metrics(".")]


def test_the_released_id_file_is_read_and_a_damaged_or_newer_one_is_refused():
    shutil.copy(FIXTURES / "tracking-1.json", "tracking.json")
    assert tracking.read_id(Path()) == "458a2e27de3e8971"
    for text, message in [("{", "damaged"), ('{"format": 1, "id": "a\'b"}', "damaged"), ('{"format": 2}', "Upgrade")]:
        Path("tracking.json").write_text(text)
        with pytest.raises(rollmq.Error, match=message):
            tracking.read_id(Path())


def test_the_released_file_of_sent_steps_is_read_and_never_goes_back():
    path = Path(shutil.copy(FIXTURES / "wandb-steps-1.json", "."))
    SentSteps(path).note(7)
    assert SentSteps(path).steps == 8192


def test_interleaved_runs_each_end_with_their_own_status(links):
    runs = [rollmq.iterate("CartPole-v1", wandb="p", **SMALL | {"out": name}) for name in "abcd"]
    for run in runs:
        next(run)
    runs[1].close()
    for run, error in [(runs[2], RuntimeError), (runs[3], KeyboardInterrupt)]:
        with pytest.raises(error):
            run.throw(error)
    list(runs[0])
    assert [link.ends for link in links] == [["finished"], ["stopped"], ["failed"], ["stopped"]]
    assert [len(link.points) for link in links] == [2, 1, 1, 1] and len({link.start.id for link in links}) == 4


def test_an_iteration_that_is_saved_is_tracked_though_an_interrupt_came_first(links, monkeypatch):
    def interrupt_once(_):
        monkeypatch.setattr(tracking, "scalars", scalars)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for _ in rollmq.iterate("CartPole-v1", wandb="p", **SMALL):
            monkeypatch.setattr(tracking, "scalars", interrupt_once)
    assert [point.steps for point in links[0].points] == [line["steps"] for line in metrics("run")] == [16, 32]


def test_only_rank_0_tracks(monkeypatch):
    monkeypatch.setattr(TrainSettings, "rank", 1)
    with training._start_fleet("CartPole-v1", TrainSettings(wandb="p", ranks=2), None, Path(), None) as fleet:
        assert not fleet.observers


def test_a_failed_request_loses_only_its_points_and_a_silent_learner_has_failed():
    replies, calls = [], []
    run = SimpleNamespace(log=lambda points: calls.append(1 / points[0].steps), end=calls.append)
    relay([[Point(0, 0, {}), Point(1, 0, {})], [Point(2, 0, {})]], run, replies.append)
    assert [(reply.refused, reply.taken) for reply in replies] == [(2, 0), (0, 1)] and calls == [0.5, "failed"]
    assert "ZeroDivisionError" in replies[0].warning


def test_an_mlflow_store_holds_one_run_with_one_value_for_each_step(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_EXPERIMENT_NAME": "mine"})  # MLflow writes to it
    uri, replies = f"sqlite:///{Path.cwd()}/new/store.db", []
    odd = ["info/x(1)", "info/x[1]", "../up", "a//b/.", "", "long" * 100]

    def start(id, resumed, steps, points, status):
        settings = {"steps": steps, "set": {"lr": 0.5}, "env_args": {"a=b": "c"}}
        run = MlflowRun(Start("mlflow", uri, id, resumed, ".", "runs/a", settings, 0), replies.append)
        relay([[*(Point(at, 1.5, values) for at, values in points), End(status)]], run, replies.append)
        return run._client, run._id

    def history(name):
        return sorted((metric.step, metric.value) for metric in client.get_metric_history(run_id, name))

    first = [(10, {"a": 1.0} | dict.fromkeys(odd, 7.0)), (10, {"eval/a": 5.0}), (20, {"a": 2.0})]
    client, run_id = start("one", False, 20, first, "stopped")
    assert client.get_run(run_id).info.status == "KILLED" and replies[-1] == Reply(taken=3)
    assert list(client.get_run(run_id).data.metrics.values()).count(7.0) == len(odd)
    assert sum("does not take the name" in reply.warning for reply in replies) == len(odd) + 1

    del os.environ["MLFLOW_EXPERIMENT_NAME"]
    os.environ.update(MLFLOW_TRACKING_URI="sqlite:///theirs.db", MLFLOW_EXPERIMENT_ID="7")
    other = start("two", True, 20, [(10, {"a": 9.0})], "failed")[1]  # as when a resume names another store
    assert start("one", True, 30, [(20, {"a": 2.5}), (20, {"eval/a": 6.0}), (30, {"a": 3.0})], "finished")[1] == run_id
    assert history("a") == [(10, 1), (20, 2), (30, 3)] and history("eval/a") == [(10, 5), (20, 6)]
    run = client.get_run(run_id)
    assert (run.info.status, client.get_run(other).info.status) == ("FINISHED", "FAILED")
    assert (run.info.run_name, client.get_experiment(run.info.experiment_id).name) == ("runs/a", "mine")
    assert (run.data.params["set.lr"], run.data.params["steps"], run.data.tags["resumed.steps"]) == ("0.5", "20", "30")
