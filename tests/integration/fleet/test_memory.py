"""Real workers whose env leaks half a megabyte a step, on a machine that kills a process at 400 MB."""

import contextlib
import os
import threading

import numpy as np
import psutil
import pytest

import rollmq
from support.envs.leaking import Leaking
from support.envs.single_agent import FaultyCartPole
from support.memory_fleet import MemorySampler, fingerprint
from support.processes import until

pytestmark = pytest.mark.fresh_interpreter  # a forked stand-in is no subprocess of its worker

CONCURRENCIES = ["none", "threads", "processes"]


@pytest.fixture
def pids(tmp_path_factory):
    return str(tmp_path_factory.mktemp("pids"))


@contextlib.contextmanager
def memory_limit(pids, limit=400_000_000):
    """Watches the processes in which this test's envs were built. Yields those that it has killed."""
    killed, done, known = set(), threading.Event(), {}

    def watch():
        while not done.wait(0.01):
            for pid in map(int, os.listdir(pids)):
                with contextlib.suppress(psutil.Error):
                    known[pid] = known.get(pid) or psutil.Process(pid)  # which cannot be taken for a later process
                    if known[pid].memory_info().rss > limit:
                        known[pid].kill()
                        killed.add(pid)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield killed
    finally:
        done.set()
        thread.join()


@pytest.mark.faults
@pytest.mark.parametrize(
    ("vector", "concurrency"), [*((False, one) for one in CONCURRENCIES), (True, "none"), (True, "processes")]
)
def test_the_run_goes_on_and_names_memory(vector, concurrency, caplog, pids):
    options = {"envs": 1, "workers": 1, "env_concurrency": concurrency, "env_args": {"pids": pids}}
    with memory_limit(pids) as killed, (rollmq.VectorEnv if vector else rollmq.Sampler)(Leaking, **options) as envs:
        if vector:
            envs.reset(seed=0)
            for _ in range(1000):
                envs.step(np.array([0]))
        else:
            assert sum(len(envs.collect(64)) for _ in range(15)) == 960
        reasons = envs.inexact_reasons if vector else envs._sampler.progress.inexact_reasons
    assert killed and len(reasons) == 1
    assert "memory had grown from" in caplog.text and "--recycle-steps" in caplog.text


@pytest.mark.parametrize(
    "concurrency", [one if one == "processes" else pytest.param(one, marks=pytest.mark.faults) for one in CONCURRENCIES]
)
def test_an_env_that_is_recycled_stays_small_and_gives_the_same_bytes(concurrency, pids):
    options, leak = (
        {"envs": 1, "reseed_steps": 50},
        {"pids": pids, "in_process": concurrency == "processes", "seconds": 0},
    )
    calm = MemorySampler("CartPole-v1", **options)
    options |= {"workers": 1, "env_args": leak, "env_concurrency": concurrency, "recycle_steps": 150}
    with memory_limit(pids, 250_000_000) as killed, rollmq.Sampler(Leaking, **options) as sampler:
        assert all(fingerprint(sampler.collect(100)) == fingerprint(calm.collect(100)) for _ in range(5))
        status = sampler._sampler.collector.status
        until(lambda: any(worker["memory_bytes"] > 20e6 for worker in status.fleet.get("workers", ())))
        assert not killed and not sampler._sampler.progress.inexact_reasons


@pytest.mark.faults
@pytest.mark.parametrize("concurrency", ["none", "processes"])
def test_a_slow_restore_shows_in_the_wait_and_in_the_status(tmp_path, concurrency):
    options = {"envs": 1, "workers": 1, "env_concurrency": concurrency}
    with rollmq.Sampler(FaultyCartPole, env_args={"folder": str(tmp_path), "seconds": 0.02}, **options) as sampler:
        sampler.collect(60)
        psutil.Process(until(lambda: sampler._sampler.collector.status.fleet["workers"])[0]["pid"]).kill()
        (thread := threading.Thread(target=sampler.collect, args=(1,))).start()
        status = sampler._sampler.collector.status
        shown = until(lambda: "restoring slot 0: step" in (fleet := status.fleet)["waiting_for"] and fleet)
        thread.join()
    assert shown["waiting_for"].endswith(" of 60") and "Add workers" not in shown["limit_words"]
