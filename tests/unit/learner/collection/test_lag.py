"""Sampling ahead of learning, by schedule."""

import numpy as np
import pytest
from msgspec.structs import replace

import rollmq
from rollmq.schemas.wire.orders import Order
from support.envs.single_agent import Counter
from support.envs.tasks import Echo
from support.memory_fleet import MemorySampler, fingerprint
from support.policies import policy_graph


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_batch_i_is_the_one_that_the_weights_of_i_minus_k_give(lag):
    lagging, strict = MemorySampler("CartPole-v1", envs=3, lag=lag), MemorySampler("CartPole-v1", envs=3)
    policies = [policy_graph(strict, seed) for seed in range(7)]
    for index, policy in enumerate(policies):
        lagging.publish(policy)
        if index == 0 or index > lag:
            strict.publish(policies[max(0, index - lag)])
        batch = lagging.collect(30)
        assert set(batch["version"]) == {1 + max(0, index - lag)}
        assert fingerprint(batch) == fingerprint(strict.collect(30))


def test_envs_step_between_collects_and_stop_k_batches_ahead():
    sampler = MemorySampler(Counter, envs=2, lag=2)
    sampler.collect(10)
    for _ in range(50):
        sampler.fleet.tick()
    assert [history.position.step for history in sampler.fleet.coordinator.order_tracker.histories.values()] == [15, 15]


def test_tasks_and_flushes_take_effect_k_batches_later_and_nothing_is_discarded():
    sampler = MemorySampler(Echo, envs=2, lag=2)
    changes = {0: lambda: sampler.publish(tasks=[{"goal": 1}]), 1: lambda: sampler.publish(tasks=[{"goal": 2}])}
    seen = []
    for index in range(7):
        (changes | {3: sampler.flush}).get(index, lambda: None)()
        batch = sampler.collect(6)
        seen.append((*np.unique(batch["reward"]), batch["t"][0]))
    assert seen == [(1, 0), (1, 3), (1, 6), (2, 0), (2, 3), (2, 0), (2, 3)] and not sampler.dropped_rows


def test_a_failed_reset_names_the_task_of_its_own_order():
    sampler = MemorySampler("CartPole-v1", envs=1, lag=2)
    sampler.publish(tasks=[{"low": -0.1}])
    sampler.collect(4)
    coordinator, new = sampler.fleet.coordinator, Order(9, tasks=({"low": "x"},), steps=4, flush_epoch=5)
    coordinator.accept = lambda *_: None  # so that the order before stays open
    coordinator.issue(replace(new, number=8, tasks=({"low": -0.1},), flush_epoch=4))
    coordinator.issue(new)
    with pytest.raises(rollmq.EnvError):
        sampler.fleet.wait(lambda: None)
    named = [notice for notice in sampler.fleet.notices if "entry 0" in notice]
    assert named and all("{'low': 'x'}" in notice for notice in named)
