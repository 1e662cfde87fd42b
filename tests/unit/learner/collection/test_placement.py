"""Which worker gets which slots."""

import collections

import pytest

from rollmq.learner.collection.fleet import placement
from rollmq.learner.collection.fleet.status import waiting
from rollmq.workers.rollout.loop import Rollout
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler, settle


def loads(sampler):
    return sorted(len(worker.tokens) for worker in sampler.fleet.coordinator.membership.workers.values())


def test_placement_fills_the_emptiest_within_caps():
    placed = placement.place(range(7), {"a": 3, "b": 0, "c": 0}, {"a": 9, "b": 2, "c": 9})
    assert collections.Counter(placed.values()) == {"a": 1, "b": 2, "c": 4}
    assert placement.rebalance({"a": 5, "b": 0}, {"a": 9, "b": 9}, lambda name: [1, 2, 3]) == {3: "b", 2: "b"}


def test_a_worker_that_joins_gets_its_share():
    sampler = MemorySampler(Counter, envs=6)
    sampler.collect(12)
    sampler.fleet.join()
    settle(sampler)
    assert loads(sampler) == [3, 3]


@pytest.mark.parametrize("reason", ["costly", "no replay"])
def test_healthy_slots_stay_where_a_move_would_cost_time_or_exactness(reason):
    sampler = MemorySampler(Counter, envs=4, no_replay=reason == "no replay")
    sampler.collect(8)
    settle(sampler)
    if reason == "costly":
        built = sampler.fleet.workers["w0"].session.source.leases.build_seconds
        built |= dict.fromkeys(built, 30.0)
        settle(sampler)
    sampler.fleet.join()
    settle(sampler)
    sampler.collect(4)
    assert loads(sampler) == [0, 4]


def test_slots_without_a_worker_are_counted_for_the_user():
    sampler = MemorySampler(Counter, envs=5, workers=0)
    sampler.fleet.join(max_slots=2)
    with pytest.raises(TimeoutError):
        sampler.collect(5, timeout=5)
    what, stuck = waiting(sampler.fleet.coordinator, {"worker": "HINT"}, sampler.fleet.now)
    assert stuck and "3 of 5 slots have none, and all workers are at their --max-slots. Add one with: HINT" in what
    sampler.fleet.join()
    assert sampler.collect(5)["t"].tolist() == [0] * 5


def test_many_envs_are_built_without_a_look_at_all_of_them_for_each(monkeypatch):
    runs, run = [], Rollout.run
    monkeypatch.setattr(Rollout, "run", lambda *arguments: runs.append(run(*arguments)))
    assert len(MemorySampler(Counter, envs=200).collect(200)) == 200 and len(runs) < 10
