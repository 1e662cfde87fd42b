"""A sweep with real processes, on a fleet that was started without a thought of it."""

import signal
from pathlib import Path

from support.processes import started, until
from support.training import metrics

ENV = """
import os
import time

import gymnasium


class Held(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        while self.steps > 48 and os.path.exists("hold"):
            time.sleep(0.02)
        return super().step(action)


def make():
    return Held(gymnasium.make("CartPole-v1"))
"""
EVALUATION = ("--eval-every", 160, "--eval-episodes", 1)


def test_a_killed_sweep_continues_on_a_shared_fleet_and_its_trials_repeat_alone(cli, redis, keys, write):
    env, where = write("held.py", ENV) + ":make", ("--redis", redis.url, "--keys", keys)
    Path("space.toml").write_text("set.lr = { choices = [0.001, 0.002, 1e30] }")
    Path("hold").touch()
    cli("broker", *where)
    cli("worker", env, "--procs", 2, *where)
    fleet = (*where, "--workers", 0, "--parallel", 2, "--out", "out")
    base = ("--envs", 2, "--horizon", 16, "--iterations", 5, "--checkpoint-seconds", 0, *EVALUATION)

    first = cli("sweep", env, "--space", "space.toml", *base, *fleet)
    until(
        lambda: sum(len(metrics(run)) == 3 for run in Path("out/runs").glob("*")) == 2, what="two trials side by side"
    )
    first.signal(signal.SIGKILL)
    Path("hold").unlink()
    summary = (second := cli("sweep", "--resume", "--json", *fleet)).summary()
    assert not started(env)

    assert [trial["state"] for trial in summary["trials"]] == ["complete", "complete", "failed"]
    assert "Lower the learning rate" in summary["trials"][2]["reason"]
    assert second.err.count("continues from its checkpoint") == 2
    alone = cli("train", env, "--config", summary["best_config"], "--workers", 1, "--out", "alone", "--json").summary()
    assert alone["weights_sha256"] == summary["trials"][0]["runs"][0]["weights_sha256"]
    assert metrics("alone")[-1]["eval/mean_return"] == summary["trials"][0]["score"]
