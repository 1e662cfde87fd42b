"""Whole runs with a lag, a stream, a buffer, a preset or an algorithm of one's own."""

import dataclasses
import importlib
import json
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ROOT, children, metrics, until
from memory import MemorySampler, fingerprint
from msgspec.structs import replace

import rollmq
from rollmq._config import algorithm as recipes
from rollmq.learner.algorithms.common.hyperparameters import ReplaySettings
from rollmq.schemas.settings import TrainSettings
from rollmq.schemas.wire.orders import Order

TINY = {"hidden": [8], "warmup": 40, "buffer": 100, "minibatch": 8, "updates_per_step": 0.2}
ECHO = f"{ROOT}/tests/envs_tasks.py:Echo"


def timeless(out):
    return [line | {"steps_per_second": 0} for line in metrics(out)]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"algo": "impala", "lag": 2}),
        ("CartPole-v1", {"algo": "dqn", "set": TINY | {"target_every": 5}}),
        ("Pendulum-v1", {"algo": "sac", "lag": 1, "set": TINY}),
    ],
    ids=["impala", "dqn", "sac"],
)
def test_a_run_that_is_interrupted_in_mid_update_resumes_exactly(env, settings, monkeypatch):
    settings = settings | {"envs": 4, "horizon": 8, "steps": 320, "record": True}
    unbroken, updates = rollmq.train(env, workers=1, out="unbroken", **settings), []
    algorithm = importlib.import_module(f"rollmq.learner.algorithms.{settings['algo']}")

    def interrupted(*arguments, update=algorithm.update):
        updates.append(update(*arguments))
        if len(updates) == 6:
            raise KeyboardInterrupt
        return updates[-1]

    monkeypatch.setattr(algorithm, "ALGORITHM", dataclasses.replace(algorithm.ALGORITHM, update=interrupted))
    with pytest.raises(KeyboardInterrupt):
        rollmq.train(env, workers=2, out="run", **settings)
    assert len(metrics("run")) == len(list(rollmq.read("run"))) == 5
    assert rollmq.train(out="run", resume=True, workers=1).weights_sha256 == unbroken.weights_sha256
    assert timeless("run") == timeless("unbroken") and metrics("run")[-1]["max_lag"] == settings.get("lag", 0)
    assert list(map(fingerprint, rollmq.read("run"))) == list(map(fingerprint, rollmq.read("unbroken")))


def test_a_lagging_run_with_a_buffer_survives_the_kill_of_a_worker_and_of_the_learner(cli):
    train = ["train", "CartPole-v1", "--algo", "dqn", "--lag", 1, "--envs", 4, "--horizon", 8, "--steps", 4800]
    train += ["--record", "--checkpoint-seconds", 0.2, *(f"--set={k}={json.dumps(v)}" for k, v in TINY.items())]
    running = cli(*train, "--workers", 2, "--out", "run")
    until(lambda: len(metrics("run")) > 20)
    children(running.pid, "rollmq.workers")[0].kill()
    until(lambda: len(metrics("run")) > 50)
    running.signal(signal.SIGKILL)
    running.wait(-signal.SIGKILL)
    hashes = {cli(*train, "--resume", "--out", out, "--json").summary()["weights_sha256"] for out in ("run", "calm")}
    assert len(hashes) == 1 and len(list(Path("run/buffer/default").iterdir())) < 6
    assert list(map(fingerprint, rollmq.read("run"))) == list(map(fingerprint, rollmq.read("calm")))


def test_a_stream_reports_its_lag_drops_and_shares_and_resumes():
    settings = {"envs": 4, "horizon": 16, "workers": 2, "stream": True, "max_lag": 2, "record": True}
    rollmq.train("CartPole-v1", steps=640, out="run", **settings)
    result = rollmq.train(out="run", resume=True, steps=1280)
    lines, batches = metrics("run"), list(rollmq.read("run"))
    assert 1 <= max(line["max_lag"] for line in lines) <= 2 and not result.bit_exact
    assert result.steps == sum(map(len, batches)) + lines[-1]["dropped_rows"] >= 1280
    for line, batch in zip(lines, batches, strict=True):
        assert line["slot_shares"] == pytest.approx([(batch["slot"] == slot).mean() for slot in range(4)], abs=1e-5)
        assert line["mean_lag"] == pytest.approx((line["version"] - batch["version"]).mean())


@pytest.mark.parametrize("mode", [{"lag": 2}, {"lag": 1, "flush_every_iteration": True}, {"stream": True}])
def test_a_run_that_samples_ahead_keeps_its_tasks_when_new_ones_are_rejected(mode, caplog):
    settings = {"envs": 2, "horizon": 15, "workers": 1, "tasks": [{"goal": 1}], "iterations": 12, "record": True} | mode
    changes = {2: [{"goal": 5}, {"goal": -1}], 7: [{"goal": 3}]}
    for iteration in rollmq.iterate(ECHO, out="run", **settings):
        if tasks := changes.pop(iteration.metrics["iteration"], None):
            iteration.set_tasks(tasks)
    goals = [set(batch["reward"]) for batch in rollmq.read("run")]
    old = 7 + mode.get("lag", 0)
    assert "keeps its old ones" in caplog.text and goals[old - 1 :] == [{1}] + [{3}] * (12 - old)
    if "lag" in mode:
        rollmq.train(ECHO, out="again", **settings | {"tasks": "run/tasks.jsonl"})
        assert list(map(fingerprint, rollmq.read("run"))) == list(map(fingerprint, rollmq.read("again")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stream": True, "lag": 1}, "Choose one"),
        ({"max_lag": 1}, "Add --stream"),
        ({"stream": True, "episodes_per_iteration": 4}, "wait for the slowest"),
        ({"algo": "maml", "tasks": [{}], "lag": 1}, "Leave out --lag"),
        ({"algo": "dqn", "set": {"buffer": 10}}, "above the buffer's size"),
        ({"algo": "sac"}, "SAC needs continuous actions"),
        ({"algo": "imapla"}, "Did you mean.*impala"),
        ({"algo": "json.tool"}, "needs a dataclass `Settings`"),
    ],
)
def test_what_makes_no_sense_is_refused_and_leaves_nothing(settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", out="run", workers=1, **settings)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("algo", "env"),
    [(algo, env) for algo in recipes.BUILT_IN_ALGORITHMS for env in recipes.find_algorithm(algo).presets],
)
def test_a_preset_is_valid_and_yields_to_the_user(algo, env):
    preset = recipes.find_algorithm(algo).presets[env]
    given = recipes.with_preset(env, {"algo": algo, "envs": 3, "set": {"max-grad-norm": 7}})
    recipe = recipes.trainer_config(TrainSettings(**given))
    assert (recipe.settings.steps_per_batch, recipe.hyperparameters.max_grad_norm) == (3 * preset.get("horizon", 64), 7)
    assert recipe.hyperparameters.lr == preset["set"]["lr"] and given["steps"] == preset["steps"]
    assert isinstance(recipe.hyperparameters, ReplaySettings) == (algo in ("dqn", "sac"))


def test_an_algorithm_of_ones_own_gets_settings_checkpoints_and_metrics():
    class Own:
        @dataclasses.dataclass
        class Settings:
            lr: float = 0.1
            pull: float = 1.0

        @staticmethod
        def update(agent, batch, settings, context):
            params, _ = agent.policy(batch.to_torch(agent.device)["obs"])
            agent.descend(loss := settings.pull * (params[:, 0] - params[:, 1]).mean())
            return {"loss": loss, "pull": settings.pull}

    settings = {"algo": Own, "envs": 2, "horizon": 8, "workers": 1, "set": {"pull": 2, "hidden": [4]}}
    unbroken = rollmq.train("CartPole-v1", out="unbroken", iterations=6, **settings)
    rollmq.train("CartPole-v1", out="run", iterations=3, **settings)
    with pytest.raises(rollmq.UsageError, match="algo was a Python callable"):
        rollmq.train(out="run", resume=True)
    assert rollmq.train(out="run", resume=True, iterations=6, algo=Own).weights_sha256 == unbroken.weights_sha256
    assert metrics("run")[-1]["pull"] == 2 and metrics("run")[-1]["loss"] < -1 and rollmq.load("run").act([0] * 4) == 1


@pytest.mark.parametrize("max_lag", [0, 1])
def test_a_lone_worker_makes_no_row_that_is_too_old(max_lag):
    with rollmq.Sampler("CartPole-v1", envs=4, workers=1) as sampler:
        for _, batch in zip(range(8), sampler.stream(steps=64, max_lag=max_lag), strict=False):
            assert len(batch) == 64
            time.sleep(0.05)  # so that the worker is waiting in Redis, which wakes it for one key alone
            sampler.publish()
        assert sampler.dropped_rows == 0


def test_a_failed_reset_names_the_task_of_its_own_order():
    sampler = MemorySampler("CartPole-v1", envs=1, lag=2)
    sampler.publish(tasks=[{"low": -0.1}])
    sampler.collect(4)
    coordinator, new = sampler.fleet.coordinator, Order(9, tasks=({"low": "x"},), steps=4, flush_epoch=5)
    coordinator.accept = lambda *_: None  # so that the order before stays open
    coordinator.issue(replace(new, number=8, tasks=({"low": -0.1},), flush_epoch=4))
    coordinator.issue(new)
    with pytest.raises(rollmq.EnvError):
        sampler.fleet.wait(lambda: None)
    named = [notice for notice in sampler.fleet.notices if "entry 0" in notice]
    assert named and all("{'low': 'x'}" in notice for notice in named)


@pytest.mark.parametrize(
    ("chosen", "words"),
    [({"warmup": 5000}, "outlasts"), ({"buffer": 10, "warmup": 5}, "smaller than a batch"), ({"n_step": 65}, "spans")],
)
def test_replay_settings_that_waste_a_run_are_pointed_out(chosen, words, caplog):
    recipes.trainer_config(TrainSettings(algo="dqn", steps=2000))
    assert not caplog.text
    recipes.trainer_config(TrainSettings(algo="dqn", steps=2000, set=chosen))
    assert words in caplog.text


@pytest.mark.parametrize(
    ("update", "lr", "message"),
    [
        (lambda self, agent, batch, settings, context: {}, 0.1, "takes no `self`"),
        (lambda *_: {"steps": 7}, 0.1, "'steps', a metric of the run's own"),
        (lambda *_: {}, -1.0, "optimiser refuses its settings"),
    ],
)
def test_mistakes_in_an_algorithm_of_ones_own_are_named(update, lr, message):
    algo = SimpleNamespace(Settings=dataclasses.make_dataclass("Settings", [("lr", float, lr)]), update=update)
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", algo=type("Own", (), vars(algo)), envs=1, steps=64)
