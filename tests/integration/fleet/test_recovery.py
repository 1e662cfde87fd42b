"""Real processes, sockets and Redis under each kind of fault. The reference is the same sampler in memory."""

import contextlib
import os
import signal
import socket
import threading

import psutil
import pytest
import torch

import rollmq
from support.envs.single_agent import FaultyCartPole, Unpicklable, notes, pong
from support.memory_fleet import MemorySampler, fingerprint
from support.processes import started, until


def workers():
    return started("rollmq.workers")


def same_batches(sampler, calm, faults, steps):
    torch.manual_seed(0)
    policy = rollmq.Policy(sampler.observation_space, sampler.action_space)
    for fault in [*faults, lambda: None]:
        for each in (sampler, calm):
            each.publish(policy)
        assert fingerprint(sampler.collect(steps)) == fingerprint(calm.collect(steps))
        fault()
    assert not sampler._sampler.progress.snapshot.drops.inexact_restarts


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [pytest.param("CartPole-v1", marks=pytest.mark.fresh_interpreter), "Hopper-v5", pong],
    ids=["CartPole", "MuJoCo", "Atari"],
)
def test_workers_that_are_killed_frozen_or_leave_change_no_byte(env, caplog):
    options = {"envs": 3, "max_episode_steps": 25, "reseed_steps": 40}
    with rollmq.Sampler(env, workers=2, worker_timeout=1.5, **options) as sampler:
        frozen = []

        def holder():
            holders = until(
                lambda: [
                    m for m in list(sampler._sampler.collector.coordinator.membership.workers.values()) if m.tokens
                ]
            )
            return psutil.Process(holders[0].identity.pid)

        def freeze():
            frozen.append(holder())
            frozen[0].suspend()

        faults = [
            lambda: holder().kill(),
            freeze,
            lambda: frozen[0].resume(),
            lambda: holder().terminate(),
            lambda: holder().send_signal(signal.SIGSEGV),
        ]
        same_batches(sampler, MemorySampler(env, **options), faults, 45)
    assert all(word in caplog.text for word in ("SIGKILL", "has been silent", "SIGSEGV"))


def test_the_private_redis_and_broker_are_started_again():
    def kill(name):
        return lambda: until(lambda: started(name))[0].kill()

    with rollmq.Sampler("CartPole-v1", envs=4, workers=2) as sampler:
        before = {worker.pid for worker in workers()}
        faults = [kill("rollmq.brokers"), kill("-server"), kill("rollmq.brokers")]
        same_batches(sampler, MemorySampler("CartPole-v1", envs=4), faults, 40)
        assert {worker.pid for worker in workers()} == before


def faulty(folder, **env_args):
    folder.mkdir(exist_ok=True)
    return {"envs": 2, "env_args": {"folder": str(folder), **env_args}}


@pytest.mark.fresh_interpreter
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("step:segfault", "died of SIGSEGV in step"),
        ("step:exit", "exited with status 3 in step"),
        ("step:hang", "passed the deadline of 2 s (--step-timeout) in step"),
        ("reset:hang", "passed the deadline of 2 s (--step-timeout) in reset"),
    ],
)
def test_an_env_that_crashes_or_hangs_is_named_and_rebuilt(tmp_path, caplog, fault, words):
    with rollmq.Sampler(
        FaultyCartPole, workers=1, step_timeout=2, **faulty(tmp_path, fault=fault, child=True)
    ) as sampler:
        same_batches(sampler, MemorySampler(FaultyCartPole, **faulty(tmp_path / "calm")), [lambda: None] * 2, 40)
        assert len(notes(tmp_path, "faults")) == 1
        (line,) = [line for line in caplog.messages if words in line]
        assert f"slot 1 on {socket.gethostname()}" in line
        first_children = list(map(int, notes(tmp_path, "child")[:4]))
        until(lambda: not any(map(running, first_children)), 10, "the dead worker's children to die")


def running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_slow_env_keeps_its_lease_even_while_it_holds_the_gil(tmp_path):
    with rollmq.Sampler(
        FaultyCartPole, workers=1, worker_timeout=1.5, **faulty(tmp_path, fault="step:hold the GIL")
    ) as sampler:
        sampler.collect(80)
    assert (len(notes(tmp_path, "faults")), len(notes(tmp_path, "built"))) == (1, 2)


def test_an_env_that_crashes_at_every_start_stops_the_run_with_its_place(tmp_path):
    with pytest.raises(rollmq.EnvError, match=r"(?s)SIGSEGV in build.*single_agent\.py.*in misbehave"):
        rollmq.Sampler(FaultyCartPole, workers=1, **faulty(tmp_path, fault="build:segfault", times=99))
    assert len(notes(tmp_path, "faults")) <= 12


def test_a_collect_that_timed_out_or_was_interrupted_leaves_no_mark(tmp_path):
    calm = MemorySampler(FaultyCartPole, **faulty(tmp_path / "calm"))
    with rollmq.Sampler(FaultyCartPole, workers=1, **faulty(tmp_path, seconds=0.01)) as sampler:
        with pytest.raises(rollmq.Timeout, match="Still waiting for"):
            sampler.collect(60, timeout=0.1)
        assert fingerprint(sampler.collect(60)) == fingerprint(calm.collect(60))
        assert len(notes(tmp_path, "built")) == 2

        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            sampler.collect(100_000)
        signal.signal(signal.SIGINT, previous)
        same_batches(sampler, calm, [], 10)
    assert sorted(notes(tmp_path, "closed")) == sorted(notes(tmp_path, "built"))
    with pytest.raises(rollmq.Error, match="closed"):
        sampler.collect(2)


def test_a_long_wait_is_explained(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("rollmq.learner.collection.collector.SLOW_WAIT_SECONDS", 1.5)
    with rollmq.Sampler(FaultyCartPole, workers=1, **faulty(tmp_path, fault="step:hold the GIL", at=1)) as sampler:
        sampler.collect(2)
    assert f"for the env of slot 1 on {socket.gethostname()}, which is in step" in caplog.text


@pytest.mark.fresh_interpreter
def test_envs_may_hold_sockets_and_databases_and_nothing_listens_beyond_loopback():
    with rollmq.Sampler(Unpicklable, envs=2, workers=1, env_args={"length": 2}) as sampler:
        assert sampler.collect(8)["obs"][:, 0].tolist() == [0, 1] * 4
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = [c.laddr.ip for process in processes for c in process.net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"] * 2
        assert workers()[0].environ()["OPENBLAS_NUM_THREADS"] == os.environ.get("OPENBLAS_NUM_THREADS", "1")
