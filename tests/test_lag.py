"""Sampling ahead of learning, by schedule."""

import numpy as np
import pytest
from envs import Counter
from envs_agents import Play
from envs_batched import vector
from envs_tasks import Echo
from memory import STORM, MemorySampler, fingerprint
from storms import check_storms, frozen, play, usual_script


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_batch_i_is_the_one_that_the_weights_of_i_minus_k_give(lag):
    lagging, strict = MemorySampler("CartPole-v1", envs=3, lag=lag), MemorySampler("CartPole-v1", envs=3)
    policies = [frozen(strict, seed) for seed in range(7)]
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
    assert [history.position.step for history in sampler.fleet.coordinator.progress_log.histories.values()] == [15, 15]


def test_tasks_and_flushes_take_effect_k_batches_later_and_nothing_is_discarded():
    sampler = MemorySampler(Echo, envs=2, lag=2)
    changes = {0: lambda: sampler.publish(tasks=[{"goal": 1}]), 1: lambda: sampler.publish(tasks=[{"goal": 2}])}
    seen = []
    for index in range(7):
        (changes | {3: sampler.flush}).get(index, lambda: None)()
        batch = sampler.collect(6)
        seen.append((*np.unique(batch["reward"]), batch["t"][0]))
    assert seen == [(1, 0), (1, 3), (1, 6), (2, 0), (2, 3), (2, 0), (2, 3)] and not sampler.dropped_rows


@pytest.mark.parametrize(
    ("env", "settings"), [("CartPole-v1", {}), (lambda: Play(jitter=3), {}), (vector(), {"envs_per_instance": 2})]
)
def test_a_storm_changes_no_byte(env, settings):
    check_storms(env, lag=2, seeds=8, **settings)


@pytest.mark.parametrize("seed", range(6))
def test_the_open_orders_and_their_weights_survive_a_restart_of_the_learner(seed):
    settings = {"envs": 4, "reseed_steps": 12, "lag": 2}
    script = usual_script("CartPole-v1", settings, [{"low": -0.1}])
    sampler, batches = MemorySampler("CartPole-v1", workers=2, weather=STORM, chaos=seed, **settings), []
    for index, item in enumerate(script):
        batches += play(sampler, [item])
        if (index + seed) % 3 == 0:
            sampler.restart_learner()
    assert batches == play(MemorySampler("CartPole-v1", **settings), script)
