"""`rollmq.train` and `rollmq.iterate`, on real processes."""

import logging
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import pytest
import torch

import rollmq
from rollmq._api import startup
from rollmq.learner.storage import run_folder
from support.envs.single_agent import FaultyCartPole, notes
from support.memory_fleet import StartedInMemory
from support.processes import until
from support.training import untimed_metrics

SMALL = {"envs": 5, "horizon": 16, "steps": 800, "max_episode_steps": 21, "reseed_steps": 30, "set": {"epochs": 2}}
ENV = "Pendulum-v1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The same run on one worker in memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "StartedSampler", StartedInMemory)
        return rollmq.train(ENV, workers=1, out=tmp_path_factory.mktemp("unbroken"), **SMALL)


def stop_after(iterations, env=ENV, **settings):
    for iteration in rollmq.iterate(env, workers=1, out="run", **SMALL | settings):
        if iteration.metrics["iteration"] == iterations:
            break


@pytest.mark.parametrize("workers", [2, 5])
def test_the_number_of_workers_changes_nothing(unbroken, workers):
    result = rollmq.train(ENV, workers=workers, **SMALL)
    assert (result.weights_sha256, result.bit_exact) == (unbroken.weights_sha256, True)
    assert result.out == "runs/Pendulum-v1-ppo-1" and untimed_metrics(result.out) == untimed_metrics(unbroken.out)


def test_a_thread_can_train_and_the_host_program_is_left_alone(unbroken):
    def host():
        logger = logging.getLogger("rollmq")
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, logger.handlers[:], logger.level, logging.root.handlers[:], torch.get_rng_state().tolist()

    before, results = host(), []
    thread = threading.Thread(
        target=lambda: results.append(rollmq.train(lambda: gymnasium.make(ENV), workers=1, seed=1, **SMALL))
    )
    thread.start()
    thread.join()
    assert host() == before and results[0].steps == 800 and results[0].weights_sha256 != unbroken.weights_sha256


def test_a_live_folder_gives_its_status_and_refuses_a_second_learner(cli):
    for _ in rollmq.iterate(ENV, workers=1, out="run", **SMALL):
        until(
            lambda: re.search(r"steps 80,.*slots: 5,", cli("status", "run").wait().out, re.S)
        )  # it is written at 4 Hz
        with pytest.raises(rollmq.Error, match="Another learner is running in run"):
            rollmq.train(out="run", resume=True)
        break


def test_a_resume_without_replay_repeats_no_step_and_says_so(tmp_path):
    settings = {"env_args": {"folder": str(tmp_path)}, "no_replay": True}
    stop_after(1, FaultyCartPole, **settings)
    with pytest.raises(rollmq.UsageError, match="was a Python callable"):
        rollmq.train(out="run", resume=True)
    result = rollmq.train(FaultyCartPole, out="run", resume=True, workers=1)
    assert (result.bit_exact, result.inexact_restarts) == (False, 5) and "--no-replay" in result.inexact_reasons[0]
    assert len(notes(tmp_path, "built")) == len(notes(tmp_path, "closed")) == 10


@pytest.mark.fresh_interpreter
def test_a_loop_that_is_never_finished_is_saved_at_exit():
    code = """
import gymnasium, rollmq
class Mine(gymnasium.envs.classic_control.CartPoleEnv): pass
gymnasium.register("Mine-v0", Mine)
loop = rollmq.iterate("Mine-v0", out="run", workers=1, envs=2)
next(loop), next(loop)
"""
    subprocess.run([sys.executable, "-c", "import gymnasium.envs.classic_control" + code], check=True)
    assert run_folder.read_checkpoint(Path("run"))[0].state.iteration == 2
