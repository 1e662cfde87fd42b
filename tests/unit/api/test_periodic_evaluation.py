"""--eval-every, --stop-at and --keep-every, and the folders that they keep."""

import json
import shutil
from pathlib import Path

import pytest

import rollmq
from rollmq._api.training import training_run
from rollmq.learner.algorithms import ppo
from rollmq.learner.storage import kept_policies
from rollmq.learner.training import evaluation
from support.envs.single_agent import Counter
from support.envs.tasks import Echo, goals
from support.paths import FIXTURES
from support.training import metrics, untimed_metrics

SMALL = {"envs": 4, "horizon": 32, "max_episode_steps": 9, "set": {"epochs": 2, "minibatch": 64}}
EVALUATED = SMALL | {"steps": 768, "eval_every": 200, "eval_episodes": 6, "keep_every": 200}
TIC_TAC_TOE = "support.envs.multi_agent:Turns"


def scores(folder):
    return {line["steps"]: line["eval/mean_return"] for line in metrics(folder) if "eval/mean_return" in line}


def files(folder):
    timed = ("metrics.jsonl", "settings.json")
    paths = [path for kept in ("best", "snapshots") for path in Path(folder, kept).rglob("*.*")]
    return {str(path.relative_to(folder)): path.name in timed or path.read_bytes() for path in paths}


@pytest.mark.parametrize("mode", [{"engine": "native", "lag": 1}, {"engine": "torch"}])
def test_each_evaluation_is_what_eval_gives_and_changes_no_training(mode):
    plain = rollmq.train("Pendulum-v1", steps=768, **SMALL, **mode)
    assert rollmq.train("Pendulum-v1", out="run", **EVALUATED, **mode).weights_sha256 == plain.weights_sha256
    found = scores("run")
    assert list(found) == [256, 512, 640] and len(set(found.values())) == 3
    assert {steps: rollmq.evaluate(f"run/snapshots/{steps}", episodes=6).mean_return for steps in found} == found
    shutil.move("run/best", "moved")
    shutil.rmtree("run")
    assert rollmq.evaluate("moved", episodes=6).mean_return == max(found.values())
    assert metrics("moved")[0]["steps"] == max(found, key=found.get)


@pytest.mark.parametrize(("module", "name"), [(evaluation, "evaluate_policy"), (kept_policies, "replace_file")])
def test_a_run_that_stops_while_it_evaluates_or_keeps_resumes_to_the_same(module, name, monkeypatch):
    rollmq.train("Pendulum-v1", out="calm", **EVALUATED)
    real, calls = getattr(module, name), []

    def failing(*arguments, **keywords):
        calls.append(1)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return real(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, failing)
        rollmq.train("Pendulum-v1", out="run", **EVALUATED)
    rollmq.train(out="run", resume=True)
    assert untimed_metrics("run") == untimed_metrics("calm") and files("run") == files("calm")


def test_the_best_policy_is_kept_across_a_resume():
    rollmq.train(Echo, out="run", tasks=goals(5), envs=1, horizon=4, iterations=1, eval_every=4, eval_episodes=1)
    for iteration in rollmq.iterate(Echo, out="run", resume=True, iterations=3):
        iteration.set_tasks(goals(1))
    assert scores("run") == {4: 50, 8: 50, 12: 10} and scores("run/best") == {4: 50}
    assert rollmq.evaluate("run/best", Echo).mean_return == 50
    with pytest.raises(rollmq.UsageError, match="scored with another --eval-episodes"):
        rollmq.train(Echo, out="run", resume=True, iterations=4, eval_episodes=2)


def test_evaluation_can_have_tasks_of_its_own():
    rollmq.train(Echo, out="run", tasks=goals(5), eval_tasks=goals(1, 2, 3), envs=2, iterations=1, eval_every=1)
    (line,) = metrics("run")
    assert (line["eval/episodes"], line["eval/task_returns"], line["task_returns"]) == (21, [10, 20, 30], [50])
    assert rollmq.evaluate("run", Echo).task_returns == [10, 20, 30]


def test_stop_at_ends_the_run_for_good(caplog):
    options = {"out": "run", "envs": 1, "horizon": 4, "iterations": 9, "eval_every": 8, "eval_episodes": 1}
    assert rollmq.train(Counter, stop_at=4, **options).iterations == 2
    assert rollmq.train(Counter, out="run", resume=True).iterations == 2 and "already reached --stop-at" in caplog.text
    assert rollmq.train(Counter, out="run", resume=True, stop_at=4.5).iterations == 9


def test_an_env_that_cannot_be_built_again_stops_the_run_at_its_start():
    def one_licence(slot):
        assert slot == 0, "no licence is left"
        return Counter()

    with pytest.raises(rollmq.EnvError, match=r"(?s)1 envs of its own.*lower --eval-envs.*no licence is left"):
        rollmq.train(one_licence, out="run", envs=1, horizon=2, eval_every=90_000)
    assert not metrics("run")


def test_self_play_is_evaluated_against_random_play_and_its_past():
    rollmq.train(TIC_TAC_TOE, out="run", envs=2, horizon=4, iterations=5, self_play=2, eval_every=40, keep_every=24)
    assert {"eval/won", "eval/lost"} < metrics("run")[-1].keys()
    assert rollmq.evaluate("run").mean_return == scores("run")[40]
    assert list(rollmq.evaluate("run", opponent="past").opponent_returns) == [f"iteration {at}" for at in (0, 2, 4)]
    assert len(rollmq.evaluate("run/snapshots/24", opponent="past").opponent_returns) == 2
    assert "won" in rollmq.evaluate("run", opponent="run/snapshots/24")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop_at": 5}, "Add --eval-every"),
        ({"eval_every": 9, "stop_at": float("nan")}, "takes a number"),
        ({"eval_every": 9, "eval_tasks": lambda rng: [{}]}, "same tasks"),
        ({"eval_every": 9, "eval_tasks": goals(1, 2), "eval_episodes": 1}, "Raise --eval-episodes"),
        ({"eval_every": 9, "eval_envs": 3, "envs_per_instance": 2}, "must be a multiple"),
        ({"eval_every": 9, "eval_opponent": "nowhere"}, "Cannot read .*nowhere"),
        ({"eval_every": 9, "eval_opponent": "random"}, "needs a PettingZoo env"),
        ({"eval_every": 9, "out": "mine"}, "best exists"),
        ({"keep_every": 9, "out": "mine"}, "snapshots exists"),
    ],
)
def test_bad_settings_are_refused_before_any_training(settings, message):
    for folder in ("best", "snapshots"):
        Path("mine", folder, "notes").mkdir(parents=True)
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train(Counter, **{"out": "run", "envs": 2, "horizon": 2} | settings)
    assert not metrics("run") and not metrics("mine")


def test_clients_alone_cannot_evaluate():
    with pytest.raises(rollmq.UsageError, match="there are only clients"):
        rollmq.iterate(external=True, spaces_from="CartPole-v1", eval_every=9)


def test_a_kept_policy_of_the_first_format_serves_every_command(run_cli):
    shutil.copytree(FIXTURES / "kept-1", "kept")
    (line,) = metrics("kept")
    summary = json.loads(run_cli("eval", "kept", "--episodes", 2, "--json").out)
    assert summary["mean_return"] == line["eval/mean_return"]
    run_cli("export", "kept")
    run_cli("train", "--init-from", "kept", "--iterations", 1, "--envs", 1)
    for flags in (["--resume"], []):
        assert "--init-from" in run_cli("train", "CartPole-v1", "--out", "kept", *flags, status=2).err


def test_an_export_that_goes_stale_is_named_and_kept(caplog):
    options = SMALL | {"eval_every": 128, "eval_episodes": 1, "out": "run"}
    rollmq.train(Counter, iterations=1, **options)
    best = Path("run/best/metrics.jsonl")
    best.write_text(json.dumps(json.loads(best.read_text()) | {"eval/mean_return": -1}) + "\n")
    for path in ("run/export.onnx", "run/best/export.onnx"):
        Path(path).write_text("mine")
    rollmq.train(Counter, iterations=2, resume=True, **options)
    for path in ("run/export.onnx", "run/best/export.onnx"):
        assert f"{path} keeps its earlier weights" in caplog.text and Path(path).read_text() == "mine"


def test_a_longer_run_of_dqn_says_that_it_explores_again(caplog):
    options = {"algo": "dqn", "envs": 1, "horizon": 8, "out": "run"}
    rollmq.train(Counter, iterations=1, **options)
    rollmq.train(Counter, iterations=10, resume=True, **options)
    assert "epsilon from 0.05 to 0.525" in caplog.text


@pytest.mark.parametrize(("length", "every", "end"), [({"steps": 100}, 120, None), ({"iterations": 2}, 300, 256)])
def test_the_end_of_a_run_is_known_for_an_algorithm_of_ones_own(caplog, length, every, end):
    training_run("CartPole-v1", SMALL | length | {"algo": ppo, "eval_every": every})
    warned = [text for text in caplog.messages if "the run ends before that" in text]
    assert warned == ([f"--eval-every is {every}, and the run ends before that, at {end} steps"] if end else [])
