"""A thread or a process for each env."""

import contextlib
import ctypes
import time
from functools import partial
from pathlib import Path

import pytest

import rollmq
from rollmq.native import kernels_version
from rollmq.schemas.wire.messages import Identity
from rollmq.workers import protocol
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.pools import ThreadPool
from rollmq.workers.envs.subprocess_pool import ProcessPool
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.supervision.launch_spec import env_source
from rollmq.workers.supervision.process_tree import new_tag
from rollmq.workers.supervision.watchdog import Watchdog
from support.envs.batched import Counter, Entangled
from support.envs.concurrency import Broken, Fragile, Gated, Nested
from support.envs.multi_agent import SPECIES, two_species
from support.memory_fleet import MemorySampler, fingerprint
from support.storms import play, usual_script

BOTH = pytest.mark.parametrize("concurrency", ["threads", "processes"])


@contextlib.contextmanager
def concurrent(env, concurrency, **settings):
    """A MemorySampler whose one worker has a real pool."""

    def rollout(spec):
        if concurrency == "threads":
            return Rollout(spec, ThreadPool(resolve(env, {}), spec, Watchdog()))
        return Rollout(spec, ProcessPool(env_source(env), spec, Watchdog(), new_tag("envs")))

    sampler = MemorySampler(env, workers=0, env_concurrency=concurrency, **settings)
    worker = protocol.Worker(Identity("w", "here", 0, kernels=kernels_version()), rollout, sampler.fleet.fetch)
    sampler.fleet.workers["w"] = worker
    try:
        yield sampler
    finally:
        worker.end()


@BOTH
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Nested, {"envs": 2}),
        (two_species, {"envs": 2, "agent_policies": SPECIES}),
        (partial(Entangled, lazy=True), {"envs": 2, "envs_per_instance": 2}),
    ],
)
def test_the_bytes_are_those_of_inline_envs(env, settings, concurrency):
    settings = settings | {"info_keys": ("step",), "reseed_steps": 10}
    script = usual_script(env, settings, [{"goal": 1}, {"goal": 2}])
    with concurrent(env, concurrency, **settings) as sampler:
        assert play(sampler, script) == play(MemorySampler(env, **settings), script)


@BOTH
def test_a_slow_reset_stalls_no_other_env_and_each_is_closed_where_it_was_built(concurrency):
    with rollmq.Sampler(Gated, envs=2, workers=1, env_concurrency=concurrency) as sampler:
        assert sampler.collect(2 * 24, timeout=60)["t"].tolist() == [0, 1] * 24
    (pid, thread), (other_pid, other_thread) = (Path(f"place-{slot}").read_text().split() for slot in (0, 1))
    assert pid != other_pid if concurrency == "processes" else pid == other_pid and thread != other_thread
    assert Path("closed-0").exists() and Path("closed-1").exists()


def test_a_crash_and_a_hang_cost_one_env_each_and_change_no_byte(caplog):
    calm = MemorySampler(partial(Counter, 0), envs=3)
    with rollmq.Sampler(Fragile, envs=3, workers=1, env_concurrency="processes", step_timeout=4) as sampler:
        for _ in range(2):
            assert fingerprint(sampler.collect(3 * 5)) == fingerprint(calm.collect(3 * 5))
    assert sorted(Path("builds").read_text().split()) == ["0", "1", "1", "2", "2"]
    assert "slot 1" in caplog.text and "at step 7, died of SIGSEGV in step" in caplog.text
    assert "slot 2" in caplog.text and "at step 8, passed the deadline of 4 s" in caplog.text


def test_a_segfault_in_a_thread_is_laid_to_its_own_slot(caplog):
    class Late(Counter):
        def __init__(self, slot):
            super().__init__()
            self.slot = slot

        def step(self, action):
            time.sleep(0 if Path("crashed").exists() else 0.02 if self.slot else 5)  # slot 0's call is the oldest
            if self.slot and self.t and not Path("crashed").exists():
                Path("crashed").touch()
                ctypes.string_at(0)
            return super().step(action)

    with rollmq.Sampler(Late, envs=2, workers=1, env_concurrency="threads") as sampler:
        sampler.collect(2 * 8)
    assert "The env of slot 1" in caplog.text and "slot 0" not in caplog.text.partition("\n")[0]


@BOTH
def test_an_exception_comes_with_the_envs_traceback(concurrency):
    with concurrent(Broken, concurrency, envs=1) as sampler, pytest.raises(rollmq.EnvError, match="no fuel") as caught:
        sampler.collect(1)
    assert "concurrency.py" in caught.value.traceback


@pytest.mark.parametrize("concurrency", ["threads", "processes"])
def test_an_env_that_is_held_up_stalls_nobody_and_its_last_rows_arrive(concurrency, tmp_path):
    class Held(Counter):
        """Slot 0 stays in its second reset until the gate opens."""

        def __init__(self, slot):
            super().__init__()
            self.slot, self.resets = slot, 0

        def reset(self, **options):
            self.resets += 1
            while self.slot == 0 and self.resets == 2 and not (tmp_path / "gate").exists():
                time.sleep(0.01)
            return super().reset(**options)

    with rollmq.Sampler(Held, envs=2, workers=1, env_concurrency=concurrency) as sampler:
        stream, early = sampler.stream(16, max_lag=10**6, timeout=30), []
        while len(early) < 10 or sum((batch["slot"] == 0).sum() for batch in early) < 4:
            early.append(next(stream))
            sampler.publish()
        assert [t for batch in early for t in batch["t"][batch["slot"] == 0]] == [0, 1, 2, 3]
        (tmp_path / "gate").touch()
        batch = next(batch for batch in stream if 0 in batch["slot"])
        assert (batch["episode"][0], batch["t"][0]) == (1, 0)
