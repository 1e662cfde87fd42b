"""Streams in a storm: each step once, with the version that chose it, or else counted as dropped."""

import collections
import itertools
import math

import numpy as np
import pytest

from rollmq.learner.training.episode_statistics import EpisodeStatistics, update_statistics
from support.envs.batched import vector
from support.envs.multi_agent import Play, Turns
from support.envs.single_agent import Counter
from support.envs.tasks import Echo
from support.memory_fleet import STORM, Faults, MemorySampler
from support.policies import policy_graph, sensitive_policy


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
    policy, batches = policy_graph(strict), []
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
    sampler = MemorySampler("CartPole-v1", 2, Faults(shuffle=0.5, delay=0.3), seed, envs=4)
    policies, mixed = [sensitive_policy(sampler, index) for index in range(12)], 0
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
    sampler, statistics, delivered = MemorySampler(Counter, 3, STORM, envs=6), EpisodeStatistics(), 0
    for batch in itertools.islice(sampler.stream(30, max_lag=max_lag), 40):
        assert len(batch) >= 30 and batch["version"].min() >= sampler.version - max_lag
        assert (batch["next_obs"][:, 0] == batch["t"] + 1).all()
        statistics, delivered = update_statistics(statistics, batch, 0)[0], delivered + len(batch)
        for _ in range(max(max_lag, 1)):  # so that a row which misses a batch or two is too old
            sampler.publish()
    assert sampler.dropped_rows == sampler._sampler.steps - delivered > 0 and set(statistics.returns) == {4}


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
