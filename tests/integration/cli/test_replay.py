"""Crashes that end a real worker, and `rollmq replay` as a process of its own."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

import rollmq
from support.envs.crashing import Fragile
from support.paths import FIXTURES, ROOT

pytestmark = pytest.mark.fresh_interpreter


def replay(*arguments, status):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    command = [sys.executable, "-m", "rollmq", "replay", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr


def file_of_first_whole_crash(caplog, play):
    """The run would go on with a new episode, so it is left as soon as it names a file."""
    while "To repeat it" not in caplog.text:
        play()
    return shlex.split(caplog.text.partition("To repeat it: ")[2].partition("\n")[0])[2]


def test_a_replay_loads_neither_torch_nor_redis_nor_zeromq(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    shown = replay(FIXTURES / "crash-1-steps.json", "support.envs.crashing:Fragile", status=1)
    imported = {line.rpartition("|")[2].strip() for line in shown.splitlines() if line.startswith("import time")}
    assert "It failed in the same way" in shown and "gymnasium" in imported
    assert not imported & {"torch", "redis", "zmq", "onnxruntime"}


@pytest.mark.faults
@pytest.mark.parametrize(
    ("concurrency", "no_replay"), [("none", False), ("none", True), ("threads", False), ("processes", False)]
)
def test_a_segfault_comes_again(caplog, concurrency, no_replay):
    options = {"envs": 2, "workers": 1, "env_concurrency": concurrency, "no_replay": no_replay}
    with rollmq.Sampler(Fragile, env_args={"how": "segfault"}, **options) as sampler:
        path = file_of_first_whole_crash(caplog, lambda: sampler.collect(40))
    shown = replay(path, *["--yes"] * no_replay, status=1)
    assert "in fail" in shown and shown.endswith("The env's process died of SIGSEGV.\n")
    assert ("the steps known to precede it" in caplog.text) == (concurrency != "processes")


@pytest.mark.faults
def test_a_hang_comes_again_and_ends_at_the_runs_deadline(caplog):
    with rollmq.Sampler(Fragile, envs=1, workers=1, step_timeout=1.5, env_args={"how": "hang"}) as sampler:
        path = file_of_first_whole_crash(caplog, lambda: sampler.collect(20))
    assert [one.name for one in Path(path).parent.iterdir()] == [Path(path).name]  # in place of the incomplete one
    shown = replay(path, status=1)
    assert "Timeout (" in shown and "in fail" in shown
    assert shown.endswith("The env's call passed the run's --step-timeout.\n")


@pytest.mark.faults
def test_an_env_that_ends_its_process_with_status_0_has_not_been_mended():
    shown = replay(FIXTURES / "crash-1-steps.json", "support.envs.crashing:Fragile", "--env-arg", "how=exit", status=1)
    assert shown.endswith("The env's process exited with status 0.\n")


@pytest.mark.faults
def test_a_vector_envs_segfault_is_whole_the_first_time(caplog):
    with rollmq.VectorEnv(Fragile, envs=1, workers=1, env_args={"how": "segfault"}) as envs:
        envs.reset(seed=0)
        path = file_of_first_whole_crash(caplog, lambda: envs.step(np.float32([[0.3]])))
    assert "died of SIGSEGV." in replay(path, status=1) and "known to precede" not in caplog.text


@pytest.mark.faults
def test_a_video_has_a_frame_for_the_reset_and_for_each_step_of_its_episode():
    rollmq.train("support.envs.crashing:Sturdy", envs=2, workers=1, horizon=16, iterations=2, record=True, out="run")
    steps = sum(int(((batch["slot"] == 1) & (batch["episode"] == 2)).sum()) for batch in rollmq.read("run"))
    replay("run", "--slot", 1, "--episode", 2, "--video", "episode.mp4", status=0)
    _, *frames = imageio_ffmpeg.read_frames("episode.mp4")
    assert [round(frame[0] / 20) for frame in frames] == list(range(steps + 1))
