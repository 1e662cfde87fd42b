"""PettingZoo envs, parallel and turn-based."""

from functools import partial

import numpy as np
import pytest
import torch

import rollmq
from support.envs.multi_agent import SPECIES, Play, Turns, tictactoe, two_species
from support.memory_fleet import MemorySampler
from support.policies import sensitive_policy


def rows(batch, *names):
    return list(zip(*(batch[name].tolist() for name in ("agent", *names)), strict=True))


def always(sampler, action):
    policy = sensitive_policy(sampler)
    with torch.no_grad():
        policy.actor.head.bias[action] = 1000
    return policy


@pytest.mark.parametrize("listed", [True, False])
def test_agents_appear_and_die(listed):
    batch = MemorySampler(partial(Play, listed=listed), envs=1, info_keys=("step",)).collect(12)
    lives = {"a": (0, 4), "b": (0, 2), "c": (1, 3)}
    assert rows(batch, "episode", "t", "reward", "terminated") == [
        (name, episode, step - first, step + 1, step + 1 == last)
        for name, (first, last) in lives.items()
        for episode in range(3)
        for step in range(first, last)
    ]
    assert (batch["next_obs"][:, 0] == batch["reward"]).all() and (batch["step"] == batch["reward"]).all()
    assert (batch["next_obs"][:, 1] == batch["action"]).all()
    assert batch.table["agent"].to_pylist() == batch["agent"].tolist() == batch.to_torch()["agent"].tolist()


def test_an_agent_dies_on_the_last_step_of_a_fragment():
    sampler = MemorySampler(Play, envs=1)
    first, second = (rows(sampler.collect(2), "reward", "terminated") for _ in range(2))
    assert [row for row in first if row[0] == "b"] == [("b", 1, False), ("b", 2, True)]
    assert second == [("a", 3, False), ("a", 4, True), ("c", 3, True)]


def test_an_id_that_is_used_again_is_a_new_trajectory():
    batch = MemorySampler(partial(Play, (("a", 0, 5), ("b", 0, 2), ("b", 3, 5))), envs=1).collect(6)
    assert rows(batch, "episode", "t", "terminated")[6:] == [
        *(("b", 0, 0, False), ("b", 0, 1, True)),
        *(("b", 1, 0, False), ("b", 1, 1, True)),
        ("b", 2, 0, False),
    ]


def test_an_early_reward_lands_on_the_first_row_and_a_late_one_is_counted():
    sampler = MemorySampler(partial(Play, gifts={1: {"c": 100}, 3: {"b": 7}, 4: {"b": 0}}), envs=1)
    assert rows(sampler.collect(4), "reward")[4:] == [("b", 1), ("b", 2), ("c", 102), ("c", 3)]
    assert sampler.drops.late_rewards == 1


def test_a_late_reward_joins_a_last_row_that_is_still_open():
    class Posthumous(Turns):
        def step(self, action):
            if self.moves == 0:  # A dies of its move, and B is next
                self.moves, self.agent_selection, self.terminations["A"] = 1, "B", True
            else:
                super().step(action)

    sampler = MemorySampler(Posthumous, envs=1)
    assert rows(sampler.collect(2), "reward", "terminated") == [("A", -1, True), ("B", 1, True)]
    assert sampler.drops.late_rewards == 0


def test_a_moves_then_b_moves_and_wins():
    batch = MemorySampler(Turns, envs=1).collect(2)
    assert rows(batch, "reward", "terminated") == [("A", -1, True), ("B", 1, True)]
    assert batch["obs"][:, 0].tolist() == [0, 1] and batch["next_obs"][:, 0].tolist() == [2, 2]


def test_an_episode_that_ends_before_its_first_action_has_no_row():
    batch = MemorySampler(partial(Turns, (0, 1)), envs=1).collect(20)
    assert rows(batch, "t", "reward", "terminated") == [("A", 0, 1, True)] * 20
    assert batch["episode"].max() > 19
    with pytest.raises(rollmq.EnvError, match="left nobody to act"):
        MemorySampler(partial(Turns, (0,)), envs=1).collect(1)


@pytest.mark.parametrize("crash", [False, True])
def test_an_open_row_keeps_its_version_and_a_flush_drops_and_counts_it(crash):
    def collect(steps):
        if crash:
            sampler.fleet.kill(*sampler.fleet.workers)
            sampler.fleet.join()
        return sampler.collect(steps)

    sampler = MemorySampler(partial(Turns, (9,)), envs=1)
    assert len(sampler.collect(1)) == 0
    sampler.publish(always(sampler, 2))
    batch = collect(3)
    assert rows(batch, "t", "version") == [("A", 0, 0), ("A", 1, 1), ("B", 0, 1)]
    np.testing.assert_allclose(batch["logp"], [-np.log(3), 0, 0], atol=1e-6)
    sampler.flush()
    assert rows(collect(2), "episode", "t") == [("A", 1, 0)]
    assert sampler.drops.dropped_rows == 1


@pytest.mark.parametrize("env", [Play, partial(Turns, (9,))])
def test_a_time_limit_ends_every_open_row(env):
    batch = MemorySampler(env, envs=1, max_episode_steps=3).collect(episodes=2)
    last = batch["terminated"] | batch["truncated"]
    assert last.sum() == (batch["t"] == 0).sum() and batch["next_obs"][:, 0].max() == 3
    assert batch["truncated"].sum() == (2 if env is Play else 4)


def test_agents_are_mapped_to_policies_with_different_spaces():
    sampler = MemorySampler(two_species, envs=2, agent_policies=SPECIES)
    policies = {name: sensitive_policy(sampler, name=name) for name in ("birds", "walkers")}
    sampler.publish(policies)
    batches = sampler.collect(episodes=4)
    assert set(batches["birds"]["agent"]) == {"bird_0", "bird_1"} and set(batches["walkers"]["agent"]) == {"a", "b"}
    for name, batch in batches.items():
        data, policy = batch.to_torch(), policies[name]
        logp = policy.distribution(policy(data["obs"])[0]).log_prob(data["action"])
        np.testing.assert_allclose(logp.detach(), batch["logp"], atol=1e-4)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({}, "other spaces than the agents with which it shares"),
        ({"bird_*": "birds"}, "agent 'a' has no policy"),
        ({"fish": "fish"} | SPECIES, "no agent maps to the policy 'fish'"),
    ],
)
def test_a_bad_mapping_is_named(mapping, message):
    with pytest.raises(rollmq.EnvError, match=message):
        MemorySampler(two_species, envs=1, agent_policies=mapping).collect(1)


def test_a_policy_may_be_for_agents_that_come_later():
    env = partial(Play, (("a", 0, 3), ("bird", 1, 3)), listed=False)
    batches = MemorySampler(env, envs=1, agent_policies={"a": "walkers", "bird": "birds"}).collect(3)
    assert rows(batches["birds"], "reward") == [("bird", 2), ("bird", 3)]


def test_opponents_act_for_all_seats_but_one_and_give_no_rows():
    sampler = MemorySampler(partial(Turns, (4,)), envs=1)
    sampler.publish(always(sampler, 0), opponents=[always(sampler, 1), always(sampler, 2)])
    batch = sampler.collect(episodes=4)
    assert (batch["action"] == 0).all() and len(batch) == 8
    first = batch["t"] == 0
    met = zip(batch["agent"][first].tolist(), batch["next_obs"][first, 1].tolist(), strict=True)
    assert sorted(met) == [("A", 1), ("A", 2), ("B", 1), ("B", 2)]
    sampler.publish(opponents=[])
    assert len(sampler.collect(episodes=4)) == 16 and not sampler.drops.dropped_rows


def test_a_random_opponent_is_uniform_in_a_box():
    played = []

    class Watched(Play):
        def step(self, actions):
            played.append(actions["bird_1"])
            return super().step(actions)

    sampler = MemorySampler(partial(Watched, (("bird_0", 0, 99), ("bird_1", 0, 99))), envs=1)
    sampler.publish(sensitive_policy(sampler), opponents=[None])
    assert set(sampler.collect(90, deterministic=True)["agent"]) == {"bird_0"}
    assert np.abs(played).max() < 1 and 0.5 < np.std(played) < 0.65


def test_tictactoe_has_only_legal_moves_and_zero_sum():
    batch = MemorySampler(tictactoe, envs=2).collect(episodes=20)
    assert batch["obs"]["action_mask"][np.arange(len(batch)), batch["action"]].all()
    assert batch["terminated"].sum() == 40 and batch["reward"].sum() == 0 and (batch["reward"] == 1).sum() > 10


def test_simple_spread_is_the_same_game_in_both_forms():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    parallel, turns = (MemorySampler(env, envs=1) for env in (spread.parallel_env, spread.env))
    for sampler in (parallel, turns):
        sampler.publish(always(sampler, 1))
    first, second = parallel.collect(episodes=1), turns.collect(episodes=1)
    assert len(first) == len(second) == 75 and first["truncated"].sum() == 3
    np.testing.assert_allclose(first["reward"], second["reward"], rtol=1e-6)
