"""Presets, and warnings about an algorithm's settings."""

import pytest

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
    assert config.hyperparameters.lr == preset["set"]["lr"] and given["steps"] == preset["steps"]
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
