"""Sampling ahead by `lag`, in a storm."""

import pytest

from support.envs.batched import vector
from support.envs.multi_agent import Play
from support.memory_fleet import STORM, MemorySampler
from support.storms import check_fast_path, check_storms, play, usual_script


@pytest.mark.parametrize(
    ("env", "settings"), [("CartPole-v1", {}), (lambda: Play(jitter=3), {}), (vector(), {"envs_per_instance": 2})]
)
def test_a_storm_changes_no_byte(env, settings):
    fleets = check_storms(env, lag=2, seeds=8, **settings)
    if env == "CartPole-v1":
        check_fast_path(fleets)


@pytest.mark.parametrize("seed", range(6))
def test_the_open_orders_and_their_weights_survive_a_restart_of_the_learner(seed):
    settings = {"envs": 4, "reseed_steps": 12, "lag": 2}
    script = usual_script("CartPole-v1", settings, [{"low": -0.1}])
    sampler, batches = MemorySampler("CartPole-v1", workers=2, faults=STORM, fault_seed=seed, **settings), []
    for index, item in enumerate(script):
        batches += play(sampler, [item])
        if (index + seed) % 3 == 0:
            sampler.restart_learner()
    assert batches == play(MemorySampler("CartPole-v1", **settings), script)
