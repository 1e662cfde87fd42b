"""Training with a lag, a stream or a replay buffer."""

from pathlib import Path

import pytest

import rollmq
from rollmq._config.algorithm_lookup import trainer_config
from rollmq.learner.training.engine import engine_of
from rollmq.schemas.settings import TrainSettings
from support.memory_fleet import fingerprint
from support.native import ENGINES
from support.paths import ECHO
from support.training import metrics, untimed_metrics

TINY = {"hidden": [8], "warmup": 40, "buffer": 100, "minibatch": 8, "updates_per_step": 0.2}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"algo": "impala", "lag": 2}),
        ("CartPole-v1", {"algo": "dqn", "set": TINY | {"target_every": 5}}),
        ("Pendulum-v1", {"algo": "sac", "lag": 1, "set": TINY}),
    ],
    ids=["impala", "dqn", "sac"],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_that_is_interrupted_in_mid_update_resumes_exactly(env, settings, engine, monkeypatch):
    settings = settings | {"engine": engine, "envs": 4, "horizon": 8, "steps": 320, "record": True}
    unbroken, updates = rollmq.train(env, workers=1, out="unbroken", **settings), []
    algorithm = engine_of(trainer_config(TrainSettings(engine=engine)))

    def interrupted(*arguments, update=algorithm.update):
        updates.append(update(*arguments))
        if len(updates) == 6:
            raise KeyboardInterrupt
        return updates[-1]

    monkeypatch.setattr(algorithm, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rollmq.train(env, workers=2, out="run", **settings)
    assert len(metrics("run")) == len(list(rollmq.read("run"))) == 5
    assert rollmq.train(out="run", resume=True, workers=1).weights_sha256 == unbroken.weights_sha256
    assert untimed_metrics("run") == untimed_metrics("unbroken") and metrics("run")[-1]["max_lag"] == settings.get(
        "lag", 0
    )
    assert list(map(fingerprint, rollmq.read("run"))) == list(map(fingerprint, rollmq.read("unbroken")))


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
