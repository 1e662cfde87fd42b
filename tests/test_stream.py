"""Free-running sampling: each step once, bounded staleness, bounded memory."""

import collections
import itertools
import math
import time

import numpy as np
import pytest
from envs import Counter, counter
from envs_agents import Play, Turns
from envs_batched import vector
from envs_tasks import Echo
from gymnasium import spaces
from memory import STORM, MemorySampler, Weather, fingerprint
from storms import frozen, network

import rollmq
from rollmq.learner.collection import coordinator
from rollmq.learner.training.episode_statistics import EpisodeStatistics, update_statistics


def idle(sampler, ticks=60):
    for _ in range(ticks):
        sampler.fleet.tick()


def made(sampler):
    return sum(history.position.step for history in sampler.fleet.coordinator.progress_log.histories.values())


def rows_of(batches):
    """Each trajectory's rows, in the sequence in which they were delivered."""
    found = collections.defaultdict(list)
    for batch in batches:
        agents = batch["agent"] if "agent" in batch else [""] * len(batch)
        names = ("t", "obs", "action", "reward", "next_obs", "terminated", "truncated", "logp")
        for key, *row in zip(
            zip(batch["slot"], agents, batch["episode"], strict=True), *(batch[n].tolist() for n in names), strict=True
        ):
            found[key].append(row)
    return found


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("env", "size"), [("CartPole-v1", 1), (lambda: Play(jitter=3), 1), (lambda: Turns((3, 6)), 1), (vector(), 2)]
)
def test_in_a_storm_each_slot_delivers_its_strict_history_once_and_in_sequence(env, size, seed):
    settings = {"envs": 4, "envs_per_instance": size, "reseed_steps": 12}
    sampler, strict = MemorySampler(env, 3, STORM, seed, **settings), MemorySampler(env, **settings)
    policy, batches = frozen(strict), []
    sampler.publish(policy)
    for batch in itertools.islice(sampler.stream(24, max_lag=1000), 14):
        batches.append(batch)
        sampler.publish(policy)
        if len(batches) == 3 + seed:
            sampler.restart_learner()
    strict.publish(policy)
    longest = max(history.position.step for history in sampler._sampler.progress.snapshot.histories.values())
    expected, got = rows_of([strict.collect(4 * longest)]), rows_of(batches)
    assert all(rows == expected[key][: len(rows)] for key, rows in got.items())
    for slot, agent, episode in got:  # no gap between episodes either
        earlier = [key for key in expected if key[:2] == (slot, agent) and key[2] < episode]
        assert all(got[key] == expected[key] for key in earlier)
    assert sampler._sampler.steps >= 14 * 24 and not sampler.dropped_rows and not sampler.drops.inexact_restarts


@pytest.mark.parametrize("seed", range(6))
def test_each_row_has_the_logp_of_the_version_that_it_names(seed):
    sampler = MemorySampler("CartPole-v1", 2, Weather(shuffle=True, delay=0.3), seed, envs=4)
    policies, mixed = [network(sampler, index) for index in range(12)], 0
    stream = sampler.stream(20)
    for policy in policies:
        batch = next(stream)
        data, mixed = batch.to_torch(), mixed + (len(set(batch["version"])) > 1)
        for version in set(batch["version"]):
            rows, expected = batch["version"] == version, math.log(0.5)
            if version:
                params = policies[version - 1](data["obs"])[0]
                expected = policy.distribution(params).log_prob(data["action"]).detach().numpy()[rows]
            np.testing.assert_allclose(batch["logp"][rows], expected, atol=1e-5)
        sampler.publish(policy)
    assert mixed


@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_what_is_too_old_is_dropped_and_counted_and_returns_stay_right(max_lag):
    sampler, scores, delivered = MemorySampler(Counter, 3, STORM, envs=6), EpisodeStatistics(), 0
    for batch in itertools.islice(sampler.stream(30, max_lag=max_lag), 40):
        assert len(batch) >= 30 and batch["version"].min() >= sampler.version - max_lag
        assert (batch["next_obs"][:, 0] == batch["t"] + 1).all()
        scores, delivered = update_statistics(scores, batch, 0)[0], delivered + len(batch)
        for _ in range(max(max_lag, 1)):  # so that a row which misses a batch or two is too old
            sampler.publish()
    assert sampler.dropped_rows == sampler._sampler.steps - delivered > 0 and set(scores.returns) == {4}


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_slow_down_for_a_slow_learner_so_that_nothing_is_dropped(workers):
    sampler = MemorySampler(Counter, workers, envs=6)
    for _ in itertools.islice(sampler.stream(60, max_lag=1), 10):
        idle(sampler)
        assert 60 <= made(sampler) - sampler._sampler.steps <= 66
        sampler.publish()
    assert not sampler.dropped_rows


def test_what_waits_for_the_learner_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_AHEAD_BYTES", 200_000)
    image = spaces.Box(0, 255, (100, 100), np.uint8)
    sampler = MemorySampler(counter(lambda self: np.zeros((100, 100), np.uint8), None, image, length=1000), envs=2)
    for _ in itertools.islice(sampler.stream(200), 3):
        idle(sampler)
    assert 0 < made(sampler) - sampler._sampler.steps <= 22


def test_nobody_waits_for_a_worker_that_is_stuck():
    sampler = MemorySampler(Counter, 2, envs=4)
    stream = sampler.stream(40)
    next(stream)
    sampler.fleet.paused["w1"], started = math.inf, sampler.fleet.now
    batches = list(itertools.islice(stream, 4))
    assert (
        sampler.fleet.now - started < 2 and "w1" in sampler.fleet.coordinator.membership.workers
    )  # it still has its leases
    assert len(set(batches[-1]["slot"])) == 2


@pytest.mark.parametrize("seed", range(10))
def test_new_tasks_end_the_old_episodes(seed):
    sampler, delivered = MemorySampler(Echo, 2, STORM, seed, envs=4), 0
    stream = sampler.stream(28, max_lag=1000)
    for goal in range(1, 7):
        sampler.publish(tasks=[{"goal": goal}, {"goal": 10 * goal}])
        batches = list(itertools.islice(stream, 1 + goal % 3))
        for batch in batches:
            assert (batch["obs"][:, 0] == goal * 10 ** batch["task"]).all()
            delivered += len(batch)
        assert all([row[0] for row in rows] == list(range(len(rows))) for rows in rows_of(batches).values())
    assert sampler.dropped_rows == sampler._sampler.steps - delivered > 0


def test_collect_after_a_stream_goes_on_from_the_last_row_delivered():
    sampler, strict = MemorySampler("CartPole-v1", envs=1), MemorySampler("CartPole-v1", envs=1)
    sampler.collect(5)
    count = 5 + sum(map(len, itertools.islice(sampler.stream(16), 3)))
    idle(sampler)
    strict.collect(count)
    assert fingerprint(sampler.collect(40)) == fingerprint(strict.collect(40))


def test_arguments_that_make_no_sense():
    with pytest.raises(rollmq.UsageError, match="takes no `lag`"):
        MemorySampler(Counter, lag=1).stream()
    for arguments in ({"steps": 0}, {"max_lag": -1}, {"steps": 1.5}):
        with pytest.raises(rollmq.UsageError, match="whole number"):
            MemorySampler(Counter).stream(**arguments)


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
