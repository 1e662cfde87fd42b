"""Which engine a run gets, and that it keeps it."""

import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from support.envs.exact import RUNS, Drift
from support.envs.single_agent import counter
from support.memory_fleet import MemorySampler, fingerprint, settle
from support.native import kernels_or_skip
from support.paths import FIXTURES
from support.training import untimed_metrics

kernels_or_skip()

SMALL = {"envs": 2, "horizon": 16, "iterations": 2}
FRAMES = counter(lambda _: np.zeros((36, 36), np.uint8), observation_space=spaces.Box(0, 255, (36, 36), np.uint8))


def stored_engine(folder):
    return json.loads(Path(folder, "settings.json").read_text())["engine"]


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_a_native_run_keeps_its_engine_and_its_bits_when_it_is_resumed(algo, caplog):
    caplog.set_level(logging.INFO, "rollmq")
    settings = SMALL | {"algo": algo, "iterations": 4}
    whole = rollmq.train("Pendulum-v1", out="whole", **settings)
    assert "Using the native engine" in caplog.text and stored_engine("whole") == "native"
    for iteration in rollmq.iterate("Pendulum-v1", out="parts", **settings):
        if iteration.metrics["iteration"] == 2:
            break
    with pytest.raises(rollmq.UsageError, match="--engine was 'native'"):
        rollmq.train(resume=True, out="parts", engine="torch")
    assert rollmq.train(resume=True, out="parts", engine="auto", threads=2).weights_sha256 == whole.weights_sha256
    assert untimed_metrics("parts") == untimed_metrics("whole")
    assert rollmq.train("Pendulum-v1", engine="torch", **settings).weights_sha256 != whole.weights_sha256


def test_a_run_from_before_there_were_engines_stays_on_torch():
    shutil.copytree(FIXTURES / "run-2", "run")
    with pytest.raises(rollmq.UsageError, match="--engine was 'torch'"):
        rollmq.train(resume=True, out="run", engine="native")
    rollmq.train(resume=True, out="run", engine="auto")
    assert stored_engine("run") == "torch"


def test_a_loss_that_is_not_finite_is_not_published():
    with pytest.raises(rollmq.Error, match="these weights were not published"):
        rollmq.train("Pendulum-v1", engine="native", set={"lr": 1e30}, **SMALL)


@pytest.mark.parametrize(
    ("env", "settings", "reason"),
    [
        ("CartPole-v1", {"policy": rollmq.Policy}, "only the built-in policy"),
        ("CartPole-v1", {"worker_device": "cpu"}, "neither --device nor --worker-device"),
        ("CartPole-v1", {"set": {"recurrent": "gru"}}, "this policy is recurrent"),
        (FRAMES, {}, "images need a CNN"),
        ("CartPole-v1", {"set": {"hidden": [1] * 64, "epochs": 1}}, "fewer than 64 hidden layers"),
    ],
)
def test_what_the_native_engine_lacks_is_named_and_left_to_torch(env, settings, reason, caplog):
    with pytest.raises(rollmq.UsageError, match=f"{reason}.*--engine torch"):
        rollmq.train(env, engine="native", **settings, **SMALL)
    caplog.set_level(logging.INFO, "rollmq")
    rollmq.train(env, out="run", **settings, **SMALL)
    assert [reason in line for line in caplog.messages if line.startswith("Using the torch engine")] == [True]
    assert stored_engine("run") == "torch"


def test_an_install_without_a_compiler_uses_torch_and_says_so(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rollmq")
    monkeypatch.setitem(sys.modules, "rollmq.native._kernels", None)
    with pytest.raises(rollmq.UsageError, match="Install rollmq again with a C compiler"):
        rollmq.train("CartPole-v1", engine="native")
    rollmq.train("CartPole-v1", **SMALL)
    assert "Using the torch engine, because the native one needs the compiled kernels" in caplog.text


@pytest.mark.parametrize(("kernels", "reason"), [(0, "installed without"), (99, "another version")])
def test_a_worker_that_lacks_the_engine_is_refused_whenever_it_joins(kernels, reason):
    calm, sampler = (MemorySampler("CartPole-v1", envs=4) for _ in range(2))
    policy = rollmq.Policy(sampler.observation_space, sampler.action_space)
    sampler.fleet.join(kernels=kernels)
    assert fingerprint(sampler.collect(16)) == fingerprint(calm.collect(16)) and not sampler.fleet.exits
    for one in (calm, sampler):
        one.publish(policy)
    for refused in (1, 2):
        assert fingerprint(sampler.collect(16)) == fingerprint(calm.collect(16))
        settle(sampler)
        assert [reason in str(error) and "--engine torch" in str(error) for error in sampler.fleet.exits] == [
            True
        ] * refused
        sampler.fleet.join(kernels=kernels)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_its_known_weights_on_any_cpu(name):
    settings, expected = RUNS[name]
    assert rollmq.train(Drift, **settings).weights_sha256[:16] == expected


def test_a_stored_native_run_resumes_to_the_weights_of_an_unbroken_one():
    """It has a lag, so its checkpoint also holds a policy as it travels to workers."""
    shutil.copytree(FIXTURES / "run-2-native", "run")
    assert rollmq.load("run").act([0.5, 0.5])["gear"] in range(3)
    assert rollmq.train(Drift, resume=True, out="run").weights_sha256.startswith(RUNS["ppo"][1])


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_minibatch_beyond_any_memory_is_named(engine):
    with pytest.raises(rollmq.Error, match=r"out of memory.*--set minibatch"):
        rollmq.train("CartPole-v1", algo="dqn", engine=engine, set={"minibatch": 10**15, "warmup": 0}, **SMALL)


def test_deploy_refuses_what_the_native_engine_would(run_cli):
    flags = "--engine", "native", "--set", "recurrent=gru"
    assert "this policy is recurrent" in run_cli("deploy", "compose", "CartPole-v1", *flags, status=2).err
