"""Rebuilding an env after a failure, exactly if that is possible."""

import gymnasium as gym
import numpy as np
import pytest

import rollmq
from rollmq.learner.collection import order_tracker
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import Death
from support.envs.single_agent import Counter, FaultyCartPole, notes
from support.memory_fleet import MemorySampler, fingerprint, settle
from support.user_files import env_file


def faulty(folder, envs=2, no_replay=False, **env_args):
    return MemorySampler(FaultyCartPole, envs=envs, no_replay=no_replay, env_args={"folder": str(folder), **env_args})


def test_an_env_that_raises_once_is_rebuilt_exactly(tmp_path, tmp_path_factory):
    sampler, calm = faulty(tmp_path, fault="step:raise"), faulty(tmp_path_factory.mktemp("calm"))
    assert [fingerprint(sampler.collect(40)) for _ in range(3)] == [fingerprint(calm.collect(40)) for _ in range(3)]
    assert len(notes(tmp_path, "built")) == 3 and len(notes(tmp_path, "closed")) == 1
    assert "slot 1 on here, at step 30, raised RuntimeError in step" in sampler.fleet.notices[0]


@pytest.mark.parametrize("call", ["build", "reset", "step"])
@pytest.mark.parametrize("no_replay", [False, True])
def test_an_env_that_keeps_raising_stops_the_run_with_its_traceback(tmp_path, call, no_replay):
    sampler = faulty(tmp_path, no_replay=no_replay, fault=f"{call}:raise", times=99)
    with pytest.raises(rollmq.EnvError, match=f"raised RuntimeError in {call}") as caught:
        for _ in range(50):
            sampler.collect(40)
    assert "in misbehave" in caught.value.traceback and "the wing came off" in caught.value.traceback
    assert "rollout.py" not in caught.value.traceback


def test_an_episode_that_keeps_crashing_is_given_up():
    sampler = MemorySampler(Counter, envs=1, env_args={"length": 99})
    sampler.collect(5)
    for _ in range(3):
        (name,) = sampler.fleet.workers
        del sampler.fleet.workers[name]
        sampler.fleet.post("learner", messages.encode(Death(name, 0, "died of SIGSEGV in step")))
        sampler.fleet.join()
        settle(sampler)
    assert sampler.collect(2)["t"].tolist() == [0, 1]
    assert sampler.drops.reasons == ("slot 0 at step 5: its env failed 3 times in a row",)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"noise": True}, "its env is not deterministic (on replay, obs differed)"),
        ({"replayable": False}, "its env is not replayable"),
        ({"no_replay": True}, "replay is off (--no-replay)"),
        ({}, "its replay log passed 4 steps"),
    ],
)
def test_where_replay_cannot_be_exact_a_new_episode_starts_and_the_run_says_why(tmp_path, options, reason, monkeypatch):
    if not options:
        monkeypatch.setattr(order_tracker, "MAX_LOG_STEPS", 4)
    sampler = faulty(tmp_path, envs=1, **options)
    sampler.collect(5)
    sampler.fleet.kill("w0")
    name = sampler.fleet.join()
    batch = sampler.collect(3)
    assert (batch["t"].tolist(), batch["episode"].tolist()) == ([0, 1, 2], [1, 1, 1])
    assert sampler.drops.inexact_restarts == 1 and reason in sampler.drops.reasons[0]
    env = sampler.fleet.workers[name].session.source._pool.envs[0]._env
    assert env.steps == (8 if "noise" in options else 3)


@pytest.mark.parametrize("whole", [False, True])
def test_an_episode_that_is_cut_in_mid_order_is_truncated_or_dropped(whole):
    sampler = MemorySampler(Counter, envs=1, no_replay=True, env_args={"length": 200})
    wanted = {"episodes": 1} if whole else {"steps": 200}
    settle(sampler)
    rollout = sampler.fleet.workers["w0"].session.source
    run, rollout.run = rollout.run, lambda seconds, credit: run(0)
    sampler.fleet.workers["w0"].session.source.__class__ = type("Eager", (type(rollout),), {"cut_due": True})
    with pytest.raises(TimeoutError):
        sampler.collect(**wanted, timeout=0.05)
    sampler.fleet.kill("w0")
    sampler.fleet.join()
    batch = sampler.collect(**wanted)
    assert len(batch) == 200
    if whole:
        assert batch["t"].tolist() == list(range(200)) and sampler.drops.dropped_rows > 0
    else:
        (cut,) = np.flatnonzero(batch["truncated"])
        assert batch["t"][cut + 1] == 0 and batch["next_obs"][cut, 0] == cut + 1


def test_the_log_is_dropped_at_each_seeded_reset():
    sampler = MemorySampler(Counter, envs=1, reseed_steps=10)
    for _ in range(50):
        sampler.collect(5)
        assert len(sampler._sampler.progress.snapshot.histories[0].log) <= 4


def test_a_wrapper_whose_statistics_a_flush_would_hide_is_named(caplog):
    sampler = MemorySampler(lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), envs=2)
    sampler.collect(20)
    assert caplog.text.count("The env has NormalizeObservation") == 1
    sampler.flush()
    sampler.collect(20)
    assert not sampler.inexact_reasons
    sampler.fleet.kill("w0")
    sampler.fleet.join()
    sampler.flush()
    sampler.collect(20)
    assert "the statistics of its NormalizeObservation were lost" in sampler.inexact_reasons[0]


@pytest.mark.parametrize(
    ("parts", "warnings"),
    [({"reward": "self.total > 50_000"}, 1), ({}, 0), ({"reset": "self.total = 0", "reward": "self.total"}, 0)],
    ids=["a curriculum", "never read", "set by reset"],
)
def test_a_counter_that_a_restore_sets_back_is_named(write, caplog, parts, warnings):
    env = write("env.py", env_file(init="self.total = 0", step="self.total += 1", **parts))
    sampler = MemorySampler(f"{env}:make", envs=2, reseed_steps=30)
    for steps, expected in ((20, 0), (100, warnings)):  # the first replay goes back to the start
        sampler.collect(steps)
        sampler.fleet.kill(next(iter(sampler.fleet.workers)))
        sampler.fleet.join()
        sampler.collect(2)
        assert caplog.text.count("The env counts self.total across its episodes") == expected
