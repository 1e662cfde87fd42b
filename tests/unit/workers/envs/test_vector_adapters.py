"""Vector envs and entangled simulators."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import rollmq
from support.envs.batched import (
    GOALS,
    MODES,
    RESETS_ITSELF,
    SIMULATORS,
    VECTOR_KINDS,
    Counter,
    Entangled,
    Homemade,
    Reusing,
    check_counter_rows,
    vector,
)
from support.memory_fleet import MemorySampler, fingerprint


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("mode", MODES)
def test_three_episodes_of_four_steps_are_twelve_rows(mode, kind):
    sampler = MemorySampler(vector(mode, kind), envs=2, envs_per_instance=2, info_keys=("step", "score"))
    try:
        batch = sampler.collect(24)
    finally:
        sampler.fleet.workers["w0"].end()
    check_counter_rows(batch)
    assert batch["t"].tolist() == [0, 1, 2, 3] * 6
    assert batch["terminated"].tolist() == [False, False, False, True] * 6
    assert batch["step"].tolist() == [1, 2, 3, 4] * 6
    np.testing.assert_array_equal(batch["score"], [np.nan, np.nan, np.nan, 42] * 6)


@pytest.mark.parametrize("name", [*MODES, "entangled"])
def test_sub_envs_give_the_bytes_of_plain_envs(name):
    plain = MemorySampler(partial(Counter, 0), envs=4)
    batched = MemorySampler(SIMULATORS[name], envs=4, envs_per_instance=2)
    for _ in range(2):
        assert fingerprint(batched.collect(80)) == fingerprint(plain.collect(80))


@contextlib.contextmanager
def two_sub_envs(env, **settings):
    sampler = MemorySampler(env, envs=2, envs_per_instance=2, **settings)
    try:
        yield sampler
    finally:
        sampler.fleet.workers["w0"].end()


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("kind", VECTOR_KINDS)
@pytest.mark.parametrize("mode", MODES)
def test_every_vector_env_plays_the_episodes_of_plain_envs(mode, kind, wrap):
    env = Counter if mode == "SameStep" and not kind.startswith("sync") else Reusing
    plain = MemorySampler(partial(Counter, 0), envs=2).collect(episodes=8)
    with two_sub_envs(vector(mode, kind, env, wrap, length=0)) as sampler:
        check_counter_rows(batch := sampler.collect(episodes=8))
    for name in ("slot", "episode", "t", "reward", "terminated"):
        np.testing.assert_array_equal(batch[name], plain[name])
    for name in ("obs", "next_obs"):  # actions depend on the step's number, which a reset may advance
        np.testing.assert_array_equal(batch[name][:, [0, 1, 3]], plain[name][:, [0, 1, 3]])


@pytest.mark.parametrize("tasks", [None, GOALS[:2]])
@pytest.mark.parametrize("limit", [None, 3])
def test_without_shared_memory_a_reset_right_after_an_end_leaves_no_false_row(tasks, limit):
    with two_sub_envs(vector(kind="pipes"), max_episode_steps=limit) as sampler:
        sampler.collect(2 * 4)
        sampler.publish(tasks=tasks)
        sampler.flush()
        check_counter_rows(batch := sampler.collect(2 * 12))
    assert (batch["obs"][:, 1] == (5 + batch["slot"] if tasks else 0)).all()


def test_a_final_observation_that_is_lost_in_a_subprocess_is_refused_but_a_chance_likeness_is_not():
    class Still(Counter):
        def show(self, action):
            return zeros

    zeros = np.zeros(4, np.float32)
    with two_sub_envs(vector("SameStep", "async", Still)) as sampler:
        assert len(sampler.collect(24)) == 24
    with two_sub_envs(vector("SameStep", "async", Reusing)) as sampler, pytest.raises(rollmq.EnvError, match="a copy"):
        sampler.collect(24)


@pytest.mark.parametrize("mode", [None, "SameStep"])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_a_final_observation_shows_that_the_env_resets_in_the_same_step(key, batched, mode):
    with two_sub_envs(partial(Homemade, key=key, batched=batched, mode=mode), info_keys=("step", "score")) as sampler:
        check_counter_rows(batch := sampler.collect(60))
    assert len(batch) == 60 and batch["step"].tolist() == (batch["t"] + 1).tolist()
    np.testing.assert_array_equal(batch["score"], np.where(batch["terminated"], 10.5 * batch["step"], np.nan))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": None}, "took a real step where a next-step autoreset was due"),
        ({"key": None, "mode": "SameStep"}, r"must give info\['final_obs'\]"),
        ({"mode": "NextStep"}, "does not say that it has then reset"),
        ({"env": Reusing}, "does not say that it has then reset"),
    ],
)
def test_an_env_that_does_not_follow_its_mode_is_refused(options, message):
    with two_sub_envs(partial(Homemade, **options)) as sampler, pytest.raises(rollmq.EnvError, match=message):
        sampler.collect(60)


def test_a_next_step_env_that_names_no_mode_runs_with_a_warning(caplog):
    class Nameless(CartPoleVectorEnv):
        metadata = {}  # noqa: RUF012

    with two_sub_envs(Nameless) as sampler:
        assert (sampler.collect(200)["reward"] == 1).all()
    assert caplog.text.count("Nameless names no autoreset mode") == 1


def test_a_step_spent_on_a_reset_is_no_row():
    batch = MemorySampler(vector(wrap=True), envs=2, envs_per_instance=2).collect(2 * 14)
    check_counter_rows(batch)
    assert batch["t"].tolist() == [0, 1, 2, 3] * 6


@pytest.mark.parametrize("name", SIMULATORS)
def test_each_sub_env_has_its_own_task(name):
    sampler = MemorySampler(SIMULATORS[name], envs=4, envs_per_instance=2)
    sampler.collect(12)
    sampler.publish(tasks=GOALS)
    batch = sampler.collect(120)
    check_counter_rows(batch)
    assert (batch["task"] == batch["slot"] % 3).all() and (batch["obs"][:, 1] == 5 + batch["task"]).all()
    assert (batch["t"][np.unique(batch["slot"], return_index=True)[1]] == 0).all()

    batch = sampler.collect(episodes=9)
    check_counter_rows(batch)
    ends = batch["terminated"]
    assert batch["slot"][ends].tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 3] and (batch["t"] == 0).sum() == 9
    assert batch["task"][ends].tolist() == [j % 3 for j in (0, 4, 8, 1, 5, 2, 6, 3, 7)]
    assert (batch["obs"][:, 1] == 5 + batch["task"]).all()


@pytest.mark.parametrize("env", [*SIMULATORS.values(), RESETS_ITSELF])
@pytest.mark.parametrize("episodes", [1, 7])
def test_whole_episodes(env, episodes):
    sampler = MemorySampler(env, envs=4, envs_per_instance=2)
    for _ in range(2):
        check_counter_rows(batch := sampler.collect(episodes=episodes))
        assert batch["terminated"].sum() == (batch["t"] == 0).sum() == episodes
        assert batch["terminated"][-1]


def test_a_simulator_that_resets_itself_cannot_have_its_tasks_mislabelled():
    sampler = MemorySampler(RESETS_ITSELF, envs=2, envs_per_instance=2)
    sampler.publish(tasks=GOALS[:2])
    batch = sampler.collect(60)
    assert (batch["obs"][:, 1] == 5 + batch["task"]).all()
    batch = sampler.collect(episodes=6)
    assert np.bincount(batch["task"][batch["terminated"]]).tolist() == [3, 3]
    assert (batch["obs"][:, 1] == 5 + batch["task"]).all()
    sampler.publish(tasks=GOALS)
    with pytest.raises(rollmq.EnvError, match="cannot change its task"):
        sampler.collect(episodes=6)


def test_only_those_who_ask_get_a_row_and_an_open_row_keeps_its_version():
    sampler = MemorySampler(SIMULATORS["lazy"], envs=3, envs_per_instance=3)
    first = sampler.collect(3 * 3)
    assert np.bincount(first["slot"], minlength=3).tolist() == [3, 1, 0]
    sampler.publish()
    second = sampler.collect(3 * 30)
    check_counter_rows(second)
    versions = second["version"][second["slot"] == 2].tolist()
    assert versions == [0] + [1] * (len(versions) - 1)


@pytest.mark.parametrize("env", [*SIMULATORS.values(), RESETS_ITSELF])
def test_a_time_limit_truncates_each_sub_env(env):
    batch = MemorySampler(env, envs=2, envs_per_instance=2, max_episode_steps=3).collect(100)
    check_counter_rows(batch)
    assert batch["t"].max() == 2 and batch["truncated"].any()
    assert (batch["truncated"] == (batch["t"] == 2) & ~batch["terminated"]).all()


@pytest.mark.parametrize("limit", [None, 11])
def test_native_cartpole(limit):
    sampler = MemorySampler("CartPole-v1", envs=8, envs_per_instance=4, max_episode_steps=limit)
    batch = sampler.collect(8 * 100)
    ends = batch["terminated"] | batch["truncated"]
    fallen = (np.abs(batch["next_obs"][:, 2]) > 0.2094395) | (np.abs(batch["next_obs"][:, 0]) > 2.4)
    assert (batch["terminated"] == fallen).all() and (batch["reward"] == 1).all()
    assert (np.abs(batch["obs"][batch["t"] == 0]) <= 0.05).all()
    assert 800 - ends.sum() <= len(batch) <= 800 - ends.sum() + 8
    assert len(np.unique(batch["obs"], axis=0)) == len(batch)
    assert batch["t"].max() == 10 if limit else not batch["truncated"].any()
    assert sampler.collect(episodes=11)["t"].tolist().count(0) == 11
    sampler.publish(tasks=[{"low": -0.1}])
    with pytest.raises(rollmq.EnvError, match="cannot take a task for each sub-env"):
        sampler.collect(8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": [0, 0]}, "must be distinct numbers below 2"),
        ({"ids": [0, 2]}, "must be distinct numbers below 2"),
        ({"ids": [0.5, 1]}, "must be distinct numbers below 2"),
        ({"ids": [False, True]}, "must be distinct numbers below 2"),
        ({"ids": 1}, "must be distinct numbers below 2"),
        ({"obs": np.zeros((2, 3))}, r"obs has shape \(2, 3\)"),
        ({"obs": [[0] * 4, [np.nan] * 4]}, "NaN or infinity in obs for slot 1"),
        ({"reward": [0, np.inf]}, "reward of sub-env 1"),
        ({"reward": [0, 0, 0]}, r"`reward` has shape \(3,\)"),
    ],
)
def test_bad_steps_are_named(changes, message):
    class Bad(Entangled):
        def step_envs(self, ids, actions):
            return rollmq.Steps(**{"ids": [0, 1], "obs": np.zeros((2, 4))} | changes)

    with pytest.raises(rollmq.EnvError, match=message):
        MemorySampler(Bad, envs=2, envs_per_instance=2).collect(4)


def test_a_wrapper_with_a_memory_is_reported_after_a_replay_and_listed_infos_are_refused():
    def sampler_of(wrapper):
        return MemorySampler(lambda num_envs: wrapper(vector()(num_envs)), envs=2, envs_per_instance=2)

    sampler = sampler_of(gymnasium.wrappers.vector.NormalizeObservation)
    for change in (sampler.flush, lambda: (sampler.fleet.kill("w0"), sampler.fleet.join())):
        sampler.collect(6)
        change()
    assert sampler.collect(2)["t"].tolist() == [0, 0] and "obs differed" in sampler.drops.reasons[0]
    with pytest.raises(rollmq.EnvError, match="Drop DictInfoToList"):
        sampler_of(gymnasium.wrappers.vector.DictInfoToList).collect(2)


def test_the_size_must_be_the_setting():
    with pytest.raises(rollmq.EnvError, match="--envs-per-instance 3"):
        MemorySampler(lambda: gymnasium.make_vec("CartPole-v1", 3), envs=6).collect(6)
    with pytest.raises(rollmq.EnvError, match="needs a vector env"):
        MemorySampler(Counter, envs=2, envs_per_instance=2).collect(2)
