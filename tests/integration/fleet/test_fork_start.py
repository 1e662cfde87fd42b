"""Workers that are forked from one process are like those that are spawned."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import rollmq
from rollmq.workers.supervision import fork_start
from rollmq.workers.supervision.fork_start import MIN_WORKERS, Fork
from rollmq.workers.supervision.supervisor import Supervisor
from support.memory_fleet import MemorySampler, fingerprint
from support.processes import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

ENV = """
import os
import time
from pathlib import Path

import gymnasium
import numpy as np


def make():
    worker, draw = os.getpid(), np.random.RandomState()
    draw.set_state(np.random.get_state())
    if not (daemon := os.fork()):
        os.setsid()
        time.sleep(600)
    Path(f"{worker}.txt").write_text(f"{daemon} {draw.random()}")
    return gymnasium.make("CartPole-v1")
"""


def kinds_of_process(monkeypatch):
    kinds, check = [], Supervisor._check
    monkeypatch.setattr(Supervisor, "_check", lambda *args: (check(*args), kinds.append(type(args[1].process))))
    return kinds


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.fresh_interpreter
def test_each_fork_is_a_child_with_its_own_generator_and_its_own_descendants(write, monkeypatch, caplog):
    kinds, calm = kinds_of_process(monkeypatch), MemorySampler("CartPole-v1", envs=MIN_WORKERS)
    with rollmq.Sampler(write("daemons.py", ENV) + ":make", envs=MIN_WORKERS, workers=MIN_WORKERS) as sampler:
        assert fingerprint(sampler.collect(40)) == fingerprint(calm.collect(40))
        until(lambda: len(list(Path().glob("*.txt"))) == MIN_WORKERS)
        notes = {int(file.stem): until(lambda file=file: file.read_text().split()) for file in Path().glob("*.txt")}
        assert Fork in kinds and len({draw for _, draw in notes.values()}) == MIN_WORKERS
        assert all(psutil.Process(pid).ppid() == os.getpid() and os.getsid(pid) == pid for pid in notes)

        victim, *others = notes
        psutil.Process(victim).kill()
        assert fingerprint(sampler.collect(40)) == fingerprint(calm.collect(40))
        assert "died of SIGKILL" in caplog.text
        until(lambda: not lives(int(notes[victim][0])))
        assert all(lives(int(notes[other][0])) for other in others)


def test_forks_that_cannot_be_adopted_give_way_to_spawned_workers(monkeypatch):
    """As where the system lets no process take in orphans."""
    monkeypatch.setattr(fork_start, "_adopt_children", lambda starter: (starter.kill(), starter.wait()))
    kinds = kinds_of_process(monkeypatch)
    with rollmq.Sampler("CartPole-v1", envs=MIN_WORKERS, workers=MIN_WORKERS) as sampler:
        assert len(sampler.collect(40)) == 40
    assert subprocess.Popen in kinds and Fork not in kinds
