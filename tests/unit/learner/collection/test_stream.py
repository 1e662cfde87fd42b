"""Free-running sampling: bounded staleness and bounded memory."""

import itertools
import math

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.learner.collection import coordinator
from support.envs.single_agent import Counter, counter
from support.memory_fleet import MemorySampler, fingerprint, settle


def made(sampler):
    return sum(history.position.step for history in sampler.fleet.coordinator.order_tracker.histories.values())


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_slow_down_for_a_slow_learner_so_that_nothing_is_dropped(workers):
    sampler = MemorySampler(Counter, workers, envs=6)
    for _ in itertools.islice(sampler.stream(60, max_lag=1), 10):
        settle(sampler, 60)
        assert 60 <= made(sampler) - sampler._sampler.steps <= 66
        sampler.publish()
    assert not sampler.dropped_rows


def test_what_waits_for_the_learner_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_AHEAD_BYTES", 200_000)
    image = spaces.Box(0, 255, (100, 100), np.uint8)
    sampler = MemorySampler(counter(lambda self: np.zeros((100, 100), np.uint8), None, image, length=1000), envs=2)
    for _ in itertools.islice(sampler.stream(200), 3):
        settle(sampler, 60)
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


def test_collect_after_a_stream_goes_on_from_the_last_row_delivered():
    sampler, strict = MemorySampler("CartPole-v1", envs=1), MemorySampler("CartPole-v1", envs=1)
    sampler.collect(5)
    count = 5 + sum(map(len, itertools.islice(sampler.stream(16), 3)))
    settle(sampler, 60)
    strict.collect(count)
    assert fingerprint(sampler.collect(40)) == fingerprint(strict.collect(40))


def test_arguments_that_make_no_sense():
    with pytest.raises(rollmq.UsageError, match="takes no `lag`"):
        MemorySampler(Counter, lag=1).stream()
    for arguments in ({"steps": 0}, {"max_lag": -1}, {"steps": 1.5}):
        with pytest.raises(rollmq.UsageError, match="whole number"):
            MemorySampler(Counter).stream(**arguments)
