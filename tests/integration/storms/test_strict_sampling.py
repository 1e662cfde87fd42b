"""The same bytes under drops, repeats, reordering, pauses and crashes."""

import functools
import random

import pytest
import torch

import rollmq
from rollmq.schemas.policy_file import PolicyGraph
from support.memory_fleet import STORM, MemorySampler, fingerprint
from support.storms import check_fast_path

ENVS = {"CartPole-v1": {}, "Pendulum-v1": {"max_episode_steps": 9}}


@functools.cache
def policies(env):
    sampler = MemorySampler(env, envs=1)
    torch.manual_seed(0)
    made = [rollmq.Policy(sampler.observation_space, sampler.action_space, hidden=[8]) for _ in range(2)]
    return [
        PolicyGraph(sampler._sampler.serialise("default", policy), *sampler._sampler.spaces.policies.values())
        for policy in made
    ]


def play(env, between=lambda sampler: None, **options):
    sampler = MemorySampler(env, envs=5, reseed_steps=20, **ENVS[env], **options)
    first, second = policies(env)
    script = [
        (lambda: None, {"steps": 35}),
        (lambda: sampler.publish(first), {"steps": 80}),
        (lambda: sampler.publish(second), {"steps": 5}),
        (lambda: sampler.publish([first, second], [{"low": -0.1}, {"low": -0.2}]), {"steps": 60}),
        (lambda: None, {"episodes": 3}),
        (sampler.flush, {"steps": 50}),
        (lambda: None, {"steps": 50}),
    ]
    batches = []
    for change, wanted in script:
        between(sampler)
        change()
        batches.append(fingerprint(sampler.collect(**wanted)))
    return sampler, batches


@functools.cache
def calm(env):
    return play(env)[1]


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("first_seed", range(0, 100, 20))
def test_a_storm_changes_no_byte(env, first_seed):
    fleets = []
    for seed in range(first_seed, first_seed + 20):
        sampler, batches = play(env, workers=1 + seed % 3, faults=STORM, fault_seed=seed)
        assert batches == calm(env), f"fault seed {seed}"
        assert not sampler.drops.inexact_restarts and not sampler.fleet.exits
        fleets.append(sampler.fleet)
    assert sum(fleet.crashes for fleet in fleets) > 10
    check_fast_path(fleets)


@pytest.mark.parametrize("seed", range(20))
def test_abandoned_orders_and_learner_restarts_leave_no_mark(seed):
    rng = random.Random(seed)

    def meddle(sampler):
        before = sampler._sampler.progress
        try:
            sampler.collect(5 * rng.randint(1, 30), timeout=rng.uniform(0.1, 2))
        except TimeoutError:
            pass
        else:
            sampler._sampler.rewind(before)
        if rng.random() < 0.4:
            sampler.restart_learner()

    assert play("CartPole-v1", meddle, workers=2, faults=STORM, fault_seed=seed)[1] == calm("CartPole-v1")


@pytest.mark.parametrize("seed", range(15))
def test_orders_given_ahead_yield_the_same_batches(seed):
    plain = MemorySampler("CartPole-v1", envs=4)
    eager = MemorySampler("CartPole-v1", envs=4, workers=2, faults=STORM, fault_seed=seed)
    for left in reversed(range(8)):
        batch = eager._sampler.collect(eager._sampler.request(40), ahead=min(left, 3))
        assert fingerprint(batch["default"]) == fingerprint(plain.collect(40))


def test_another_seed_gives_other_bytes():
    assert play("CartPole-v1", seed=1)[1][0] != calm("CartPole-v1")[0]
