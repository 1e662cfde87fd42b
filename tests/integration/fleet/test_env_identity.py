"""Workers whose code is not, or is no longer, the run's."""

import os
import re
import shlex
import signal

import pytest

import rollmq
from rollmq.workers.supervision.process_tree import TAG, process_tree
from support.forking import program_pid
from support.processes import until
from support.user_files import env_file

ENV = env_file(top="import rewards", reward="rewards.PAY")


def project(write, folder, pay):
    write(f"{folder}/rewards.py", f"PAY = {pay}")
    return write(f"{folder}/env.py", ENV)


@pytest.mark.slow
def test_a_fleet_that_waits_follows_edits_and_strangers_are_named(cli, redis, write):
    where = ("--redis", redis.url)

    def sample(*flags):
        return cli("sample", "here/env.py:make", "--workers", 0, "--envs", 2, "--steps", 128, "--json", *where, *flags)

    cli("broker", *where)
    worker = cli("worker", f"{project(write, 'there', 0)}:make", *where)
    until(lambda: "waiting for a learner" in worker.err)
    for pay in (1, 100):
        project(write, "here", pay), project(write, "there", pay)
        summary = sample().summary()
        assert (summary["mean_return"], summary["bit_exact"]) == (20 * pay, True)
    assert "starting another" not in worker.err

    project(write, "here", 2)
    allowed = sample("--allow-other-code").summary()
    assert not allowed["bit_exact"] and "differs from the run in rewards.py" in allowed["inexact_reasons"][0]
    learner = sample()
    assert "its code of the env differs from the run's in rewards.py" in worker.wait(1).err
    cli("worker", "here/env.py:other", *where)
    assert not learner.summary()["bit_exact"] and "runs the env env:other, and the run's is env:make" in learner.err


def test_a_worker_joins_with_the_flags_that_its_refusal_gives(cli, redis, write):
    where = ("--redis", redis.url)
    write("short.py", "from gymnasium.wrappers import TimeLimit as Short")
    cli("broker", *where)
    changes = ("--wrapper", "short.py:Short( max_episode_steps = 3 )", "--frame-stack", 2)
    learner = cli("sample", "CartPole-v1", *changes, "--workers", 0, "--envs", 1, "--steps", 64, "--json", *where)
    flags = re.search(r"Add: (.*)", cli("worker", "CartPole-v1", *where).wait(1).err)[1]
    cli("worker", "CartPole-v1", *shlex.split(flags), *where)
    summary = learner.summary()
    assert (summary["mean_return"], summary["bit_exact"]) == (3, True)


@pytest.mark.parametrize(
    ("concurrency", "module"), [("none", "workers"), ("processes", "workers.envs.subprocess_pool")]
)
def test_a_restart_after_an_edit_mixes_no_code(write, concurrency, module):
    with rollmq.Sampler(f"{project(write, '.', 1)}:make", envs=1, env_concurrency=concurrency) as sampler:
        sampler.collect(1)
        project(write, ".", 100)
        assert sampler.collect(1)["reward"].tolist() == [1]
        for process in process_tree(os.environ[TAG]):
            if f"rollmq.{module}" in process.cmdline():
                os.kill(program_pid(process.pid), signal.SIGKILL)  # its launcher's death would reach it too late
        with pytest.raises(rollmq.Error, match=r"edited during the run \(rewards\.py\)"):
            sampler.collect(1)
