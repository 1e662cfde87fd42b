"""Training from Python: stopping and resuming a run, and its folder."""

import errno
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import rollmq
from rollmq.learner.algorithms.common.adam import Adam
from rollmq.learner.storage import checkpoint, run_folder
from support.native import ENGINES
from support.paths import FIXTURES
from support.training import metrics, untimed_metrics

SMALL = {"envs": 5, "horizon": 16, "steps": 800, "max_episode_steps": 21, "reseed_steps": 30, "set": {"epochs": 2}}
ENV = "Pendulum-v1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return rollmq.train(ENV, workers=1, out=tmp_path_factory.mktemp("unbroken"), **SMALL)


def stop_after(iterations, env=ENV, **settings):
    for iteration in rollmq.iterate(env, workers=1, out="run", **SMALL | settings):
        if iteration.metrics["iteration"] == iterations:
            break


def test_a_run_that_ended_no_iteration_gives_way_to_the_next(unbroken):
    with pytest.raises(rollmq.EnvError, match="could not be converted to a float"):
        rollmq.train(ENV, workers=1, out="run", tasks=[{"x_init": "left"}], **SMALL | {"seed": 3, "set": {"hidden": 8}})
    Path("run/notes.txt").write_text("mine")
    assert rollmq.train(ENV, workers=1, out="run", **SMALL).weights_sha256 == unbroken.weights_sha256
    assert sorted(os.listdir("run")) == sorted([*os.listdir(unbroken.out), "crashes", "notes.txt"])
    Path("run/metrics.jsonl").unlink()
    with pytest.raises(rollmq.UsageError, match="already holds a run"):
        rollmq.train(ENV, out="run")


def test_a_runs_folder(unbroken):
    out = Path(unbroken.out)
    assert sorted(os.listdir(out)) == [
        run_folder.PREVIOUS,
        run_folder.CURRENT,
        "events.jsonl",
        "fingerprint.json",
        "metrics.jsonl",
        "policy.onnx",
        "run-state.json",
        "settings.json",
    ]
    assert [(m["iteration"], m["steps"], m["version"], m["max_lag"]) for m in metrics(out)] == [
        (i, 80 * i, i, 0) for i in range(1, 11)
    ]
    assert metrics(out)[0]["mean_return"] is None and metrics(out)[-1]["mean_return"] == unbroken.mean_return < 0
    assert {"approx_kl", "clip_fraction", "entropy", "explained_variance", "value_loss"} < metrics(out)[0].keys()
    assert json.loads((out / "settings.json").read_text())["set"]["epochs"] == 2
    with pytest.raises(rollmq.UsageError, match=r"already holds a run\. Continue it with --resume"):
        rollmq.train(ENV, out=out)
    Path("metrics.jsonl").write_text("mine")
    with pytest.raises(rollmq.UsageError, match="would be overwritten"):
        rollmq.train(ENV, out=".")


def test_break_saves_and_resume_ends_where_an_unbroken_run_does(unbroken):
    stop_after(3)
    assert len(metrics("run")) == 3
    for changed, name in [
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"set": {"lr": 1}}, "--set lr"),
        ({"env": "CartPole-v1"}, "ENV"),
        ({"env_args": {"g": 1}}, "--env-arg"),
    ]:
        with pytest.raises(rollmq.UsageError, match=f"cannot change these settings: {name}"):
            rollmq.train(out="run", resume=True, **changed)
    assert rollmq.train(ENV, out="run", resume=True, workers=2, **SMALL).weights_sha256 == unbroken.weights_sha256
    assert untimed_metrics("run") == untimed_metrics(unbroken.out)
    longer = rollmq.train(out="run", resume=True, steps=900, workers=1)
    assert (longer.steps, len(metrics("run"))) == (960, 12)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_interrupt_inside_an_update_saves_the_iteration_before_it(engine, monkeypatch):
    unbroken = rollmq.train(ENV, engine=engine, workers=1, **SMALL)
    optimiser = Adam if engine == "torch" else importlib.import_module("rollmq.learner.native.descent").Descent
    calls, step = iter(range(99)), optimiser.step

    def interrupted(*arguments):
        metrics = step(*arguments)
        if next(calls) == 6:
            raise KeyboardInterrupt
        return metrics

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimiser, "step", interrupted)
        rollmq.train(ENV, engine=engine, out="run", workers=1, **SMALL)
    assert rollmq.train(out="run", resume=True, workers=1).weights_sha256 == unbroken.weights_sha256


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:-9] + b"x" + data[-8:]], ids=["torn", "flipped"]
)
def test_a_damaged_checkpoint_leaves_the_previous_one(unbroken, damage, caplog):
    stop_after(4, checkpoint_seconds=0)
    current = Path("run") / run_folder.CURRENT
    current.write_bytes(damage(current.read_bytes()))
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"iteration": 5, "ste')
    assert rollmq.train(out="run", resume=True, workers=1).weights_sha256 == unbroken.weights_sha256
    assert "is damaged" in caplog.text and untimed_metrics("run") == untimed_metrics(unbroken.out)
    for name in (run_folder.CURRENT, run_folder.PREVIOUS):
        (Path("run") / name).write_bytes(b"")
    with pytest.raises(rollmq.Error, match="Restore a copy"):
        rollmq.train(out="run", resume=True)


def test_a_full_disk_leaves_the_last_checkpoint(unbroken):
    partial = Path("run") / f".{run_folder.CURRENT}.partial"
    with pytest.raises(rollmq.Error, match=f"{os.strerror(errno.ENOSPC)}.*continue with --resume"):
        for iteration in rollmq.iterate(ENV, workers=1, out="run", checkpoint_seconds=0, **SMALL):
            if iteration.metrics["iteration"] == 3:
                partial.symlink_to("/dev/full")
    assert rollmq.train(out="run", resume=True, workers=1).weights_sha256 == unbroken.weights_sha256


def test_a_loaded_policy_normalises_as_training_did_and_needs_no_torch(unbroken):
    tensors = checkpoint.decode((Path(unbroken.out) / run_folder.CURRENT).read_bytes()).tensors
    weights = {key.partition("policy.")[2]: value for key, value in tensors.items() if "/agent/policy." in key}
    obs = np.float32([[1, 0, 3], [0, 1, -2]])
    x = (obs - weights["moments.0.mean"]) / np.sqrt(weights["moments.0.variance"] + 1e-8)
    for layer in ("body.0", "body.2", "head"):
        x = x @ weights[f"module.actor.{layer}.weight"].T + weights[f"module.actor.{layer}.bias"]
        x = x if layer == "head" else np.maximum(x, 0)  # the preset has relu
    policy = rollmq.load(unbroken.out, seed=0)
    np.testing.assert_allclose(policy.act(obs), x, atol=1e-5)
    assert policy.action_space.contains(policy.act([1, 0, 3])) and policy.act(obs[0], deterministic=False) != x[0]
    with pytest.raises(rollmq.Error, match=r"shape \(2,\)"):
        policy.act([1, 0])
    code = f"import rollmq, sys; rollmq.load({unbroken.out!r}).act([1, 0, 3]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


class Own(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 1 + rollmq.Distribution.width(action_space))
        )

    def forward(self, obs):
        out = self.layers(obs)
        return out[:, 1:], out[:, 0]


def test_a_module_of_ones_own_trains_and_resumes_with_a2c():
    settings = {"policy": Own, "algo": "a2c", "set": {}}
    stop_after(4, **settings)
    resumed = rollmq.train(out="run", resume=True, policy=Own, workers=1)
    assert resumed.weights_sha256 == rollmq.train(ENV, workers=1, **SMALL | settings).weights_sha256


def test_the_stored_run_of_format_1_opens_whole():
    shutil.copytree(FIXTURES / "run-1", "run")
    old = metrics("run")
    assert rollmq.load("run").act([0, 0, 0.1, 0]) in (0, 1)
    result = rollmq.train(out="run", resume=True, workers=1, steps=96)
    assert metrics("run")[:2] == old and (result.steps, result.bit_exact) == (96, True)


def test_a_run_from_a_later_release_is_refused(unbroken, monkeypatch):
    shutil.copytree(unbroken.out, "run")
    monkeypatch.setattr(checkpoint, "STORED_TASKS_FORMAT", 0)
    with pytest.raises(rollmq.Error, match="has format 1, and this rollmq reads up to 0"):
        rollmq.train(out="run", resume=True)
