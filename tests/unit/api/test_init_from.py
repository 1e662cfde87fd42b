"""--init-from, and the extension of a finished run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.learner.storage.run_folder import read_checkpoint
from rollmq.learner.training.trainer import Trainer
from support.envs.multi_agent import Turns
from support.envs.ranges import Thermostat
from support.envs.single_agent import Counter, counter
from support.paths import FIXTURES, SUPPORT
from support.training import metrics, saved_weights

TINY = {"envs": 2, "horizon": 16, "iterations": 2}


@pytest.fixture
def start(monkeypatch):
    """Leaves a new run as it is before its first update."""

    def stop(*_, **__):
        raise KeyboardInterrupt

    def begin(env=None, **settings):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "iterate", stop)
            rollmq.train(env, out="new", **settings)

    return begin


def same_weights(one, other):
    ours, theirs = saved_weights(one), saved_weights(other)
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize(
    ("source", "new"),
    [
        ({"engine": "native", "set": {"hidden": [8], "activation": "tanh"}}, {"engine": "torch", "algo": "a2c"}),
        ({"engine": "torch", "algo": "impala", "frame_stack": 2}, {"engine": "native", "algo": "ppo", "seed": 5}),
        ({"wrappers": ["TimeAwareObservation(flatten=False)"], "critic_only": ["time"], "eval_every": 64}, {}),
        ({"algo": "sac", "set": {"hidden": [8], "warmup": 8, "minibatch": 4}}, {}),
    ],
)
def test_a_new_run_starts_with_the_sources_weights_and_score(source, new, start, caplog):
    rollmq.train("Pendulum-v1", out="old", max_episode_steps=9, **TINY, **source)
    start(init_from="old", envs=2, **new)
    assert same_weights("old", "new") and not caplog.messages
    assert rollmq.evaluate("new").mean_return == pytest.approx(rollmq.evaluate("old").mean_return, rel=1e-6)
    assert not [key for key in read_checkpoint(Path("new"))[0].tensors if "optimiser" in key]
    shutil.rmtree("old")
    assert rollmq.train(out="new", resume=True, iterations=1).steps == metrics("new")[0]["steps"]


@pytest.mark.parametrize(("name", "env"), [("run-1", None), ("run-1-box", Thermostat)])
def test_runs_of_the_first_release_are_sources(name, env, start, caplog):
    start(env, init_from=FIXTURES / name)
    assert same_weights(FIXTURES / name, "new") and all("trained with --tasks" in text for text in caplog.messages)
    scores = [rollmq.evaluate(folder, env, 2, envs=2).mean_return for folder in (FIXTURES / name, "new")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


def test_maml_gives_its_actor_to_ppo(start, caplog):
    options = {"tasks": [{"arm": 0}], "envs": 2}
    rollmq.train(f"{SUPPORT}/envs/tasks.py:Bandit", algo="maml", iterations=1, out="old", **options)
    start(init_from="old", algo="ppo", **options)
    old, new = saved_weights("old"), saved_weights("new")
    assert all(np.array_equal(old[key], new[key]) for key in old) and len(new) > len(old) and not caplog.messages


def test_one_policy_starts_each_of_several(start):
    rollmq.train(Turns, out="old", **TINY)
    start(Turns, init_from="old", agent_policies={"A": "a", "B": "b"})
    old, new = saved_weights("old"), saved_weights("new")
    assert all(np.array_equal(old[key], new[key.replace("default", name)]) for key in old for name in "ab")


def test_another_env_gets_only_the_settings_that_it_is_given(start, caplog):
    rollmq.train(Counter, env_args={"length": 9}, out="old", **TINY)
    start(counter(observation_space=spaces.Box(-9, 9, (1,), np.float64)), init_from="old")
    assert same_weights("old", "new") and json.loads(Path("new/settings.json").read_text())["env_args"] == {}
    assert len(caplog.messages) == 1 and "trained with --env-arg length=9" in caplog.text


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Acrobot-v1", {}, r"It has obs Box.*\(4,\).*Discrete\(2\); the env has obs Box.*\(6,\).*Discrete\(3\)"),
        (None, {"set": {"hidden": [32]}}, r"has hidden=\[64, 64\] and not \[32\]"),
        (None, {"algo": "dqn"}, "Only on-policy"),
        (None, {"policy": lambda *both: rollmq.Policy(*both, hidden=[3])}, r"shape \(64,\) there, and .*\(3,\) here"),
        (None, {"init_from": "nowhere"}, "holds no run"),
        (None, {"out": "old"}, "already holds a run"),
        (None, {"out": "old", "resume": True}, "cannot change these settings: --init-from"),
    ],
)
def test_what_does_not_fit_is_refused(env, settings, message):
    rollmq.train("CartPole-v1", out="old", **TINY)
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train(env, **{"init_from": "old", "out": "new"} | settings)
    assert not Path("new").exists() and len(metrics("old")) == 2


def test_a_module_that_now_acts_differently_is_pointed_out(start, caplog):
    def factory(activation):
        return lambda *both: rollmq.Policy(*both, activation=activation)

    rollmq.train("CartPole-v1", policy=factory("tanh"), out="old", **TINY)
    start(init_from="old", policy=factory("relu"))
    assert "does not act as policy.onnx does" in caplog.text


@pytest.mark.parametrize(("anneal", "warnings"), [(True, 1), (False, 0)])
def test_extending_a_run_announces_that_its_rate_goes_back_up(anneal, warnings, caplog):
    for _ in rollmq.iterate(Counter, out="run", set={"lr": 0.01, "anneal_lr": anneal}, **TINY):
        break
    rollmq.train(Counter, out="run", resume=True)
    assert not caplog.messages
    rollmq.train(Counter, out="run", resume=True, iterations=4)
    assert caplog.text.count("lr from 0 to 0.005") == warnings == len(caplog.messages)
    assert metrics("run")[2]["lr"] == (0.005 if anneal else 0.01)


def test_a_wrapper_that_replaces_the_runs_own_is_announced(caplog):
    small = {"envs": 1, "horizon": 8, "iterations": 1}
    rollmq.train("CartPole-v1", wrappers=["TimeLimit(max_episode_steps=5)"], out="source", **small)
    for wrapper, warns in (("TimeLimit(max_episode_steps=6)", False), ("RecordEpisodeStatistics", True)):
        caplog.clear()
        rollmq.evaluate("source", episodes=1, wrappers=[wrapper])
        rollmq.train(init_from="source", wrappers=[wrapper], **small)
        assert caplog.text.count("trained with --wrapper 'TimeLimit(max_episode_steps=5)'") == 2 * warns


def test_self_play_that_is_left_out_is_announced(caplog):
    small = {"envs": 1, "horizon": 8, "iterations": 1}
    rollmq.train("support.envs.multi_agent:Turns", self_play=1, out="source", **small)
    rollmq.train(init_from="source", self_play=2, **small)
    assert "--self-play" not in caplog.text
    rollmq.train(init_from="source", **small)
    assert "was trained with --self-play, which this run gets only if you pass it" in caplog.text
