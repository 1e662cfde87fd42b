"""Presets, and warnings about an algorithm's settings."""

import logging
from functools import partial

import gymnasium
import pytest

import rollmq
from rollmq._config import algorithm_lookup as algorithm_config
from rollmq.learner.algorithms.common.hyperparameters import ReplaySettings
from rollmq.schemas.settings import TrainSettings


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        (algo, env)
        for algo in algorithm_config.BUILT_IN_ALGORITHMS
        for env in algorithm_config.find_algorithm(algo).presets
    ],
)
def test_a_preset_is_valid_and_yields_to_the_user(algo, env):
    preset = algorithm_config.find_algorithm(algo).presets[env]
    given = algorithm_config.with_preset(env, {"algo": algo, "envs": 3, "set": {"max-grad-norm": 7}})
    config = algorithm_config.trainer_config(TrainSettings(**given))
    assert (config.settings.steps_per_batch, config.hyperparameters.max_grad_norm) == (3 * preset.get("horizon", 64), 7)
    assert given["set"] == preset["set"] | {"max_grad_norm": 7} and given.get("steps") == preset.get("steps")
    assert isinstance(config.hyperparameters, ReplaySettings) == (algo in ("dqn", "sac"))


@pytest.mark.parametrize(
    ("chosen", "words"),
    [({"warmup": 5000}, "outlasts"), ({"buffer": 10, "warmup": 5}, "smaller than a batch"), ({"n_step": 65}, "spans")],
)
def test_replay_settings_that_waste_a_run_are_pointed_out(chosen, words, caplog):
    algorithm_config.trainer_config(TrainSettings(algo="dqn", steps=2000))
    assert not caplog.text
    algorithm_config.trainer_config(TrainSettings(algo="dqn", steps=2000, set=chosen))
    assert words in caplog.text


def test_the_length_of_a_batch_of_episodes_is_not_guessed(caplog):
    algorithm_config.trainer_config(TrainSettings(algo="dqn", iterations=1, envs=1, episodes_per_iteration=500))
    assert not caplog.text


NO_PRESET = "so defaults apply. It has one where ENV is CartPole-v1, Pendulum-v1"


@pytest.mark.parametrize(
    ("env", "settings", "notice"),
    [
        ("Acrobot-v1", {}, "for ppo on Acrobot-v1: steps=200000, lr=0.003, gamma=0.99, gae_lambda=0.95, epochs=5"),
        ("Acrobot-v1", {"iterations": 1, "set": {"gae-lambda": 1, "lr": 1}}, "Acrobot-v1: gamma=0.99, epochs=5"),
        ("CartPole-v1", {"algo": "impala", "steps": 9, "episodes_per_iteration": 1}, "CartPole-v1: lr=0.001"),
        ("CartPole-v1", {"algo": "dqn", "policy": rollmq.Policy}, "anneal_lr=True, normalise_obs=True"),
        (
            "CartPole-v1",
            {"algo": "impala", "steps": 9, "horizon": 1, "set": {"lr": 1, "normalise_obs": True}},
            "replace all of its values",
        ),
        ("wrapped.py:make", {}, f"no preset for ppo on wrapped.py:make, {NO_PRESET}"),
        (partial(gymnasium.make, "Acrobot-v1"), {}, f"no preset for ppo on this env, {NO_PRESET}"),
        ("Acrobot-v1", {"algo": "a2c"}, "no preset for a2c on Acrobot-v1, so defaults apply"),
    ],
)
def test_a_new_run_says_which_values_of_a_preset_it_has(env, settings, notice, caplog):
    caplog.set_level(logging.INFO, "rollmq")
    rollmq.iterate(env, **settings)
    (said,) = caplog.messages
    assert notice in said
