"""From the settings `algo`, `set` and `policy` to an algorithm with its hyperparameters."""

import importlib
import logging
from typing import Any

from rollmq._config.loading import convert
from rollmq.learner.algorithms.common.interface import Algorithm
from rollmq.learner.training.algorithm_checks import algorithm_of
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import UsageError, sentence, suggest
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.user_code.importing import find_policy_factory, import_code

log = logging.getLogger("rollmq")

BUILT_IN_ALGORITHMS = ("ppo", "a2c", "impala", "dqn", "sac", "maml")


def find_algorithm(algo: Any) -> Algorithm:
    """From the name of a built-in one, the path or name of a module, or a module or class itself."""
    if not isinstance(algo, str):
        return algorithm_of(algo, algo)
    if algo in BUILT_IN_ALGORITHMS:
        return algorithm_of(importlib.import_module(f"rollmq.learner.algorithms.{algo}"), algo)
    if "." not in algo:
        advice = suggest(algo, BUILT_IN_ALGORITHMS)
        raise UsageError(f"Unknown algorithm {algo!r}. {advice} One of your own is path/to/file.py.")
    return algorithm_of(import_code(algo), algo)


def with_preset(env: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given, over those that the algorithm has for this env."""
    algo, env_id = given.get("algo", TrainSettings.algo), env.rpartition(":")[2] if isinstance(env, str) else ""
    preset = convert(TrainSettings, find_algorithm(algo).presets.get(env_id, {}), f"The preset for {env_id}: ")
    if not preset:
        return given
    values = ", ".join(f"{key}={value}" for key, value in (preset | preset.get("set", {})).items() if key != "set")
    log.info("Using the preset for %s on %s, where your own settings win: %s", algo, env_id, values)
    own = {key.replace("-", "_"): value for key, value in given.get("set", {}).items()}
    return preset | given | {"set": preset.get("set", {}) | own}


def hyperparameters_for(algorithm: Algorithm, settings: TrainSettings) -> Any:
    where = f"--set{' or the stored settings' if settings.resume else ''}, for {settings.algo}: "
    try:
        return algorithm.settings(**convert(algorithm.settings, settings.set, where))
    except (AssertionError, ValueError) as error:  # from the algorithm's own `__post_init__`
        raise UsageError(sentence(f"{where}{error}")) from error


def trainer_config(settings: TrainSettings) -> TrainerConfig:
    algorithm = find_algorithm(settings.algo)
    hyperparameters = hyperparameters_for(algorithm, settings)
    config = TrainerConfig(settings, algorithm, hyperparameters, find_policy_factory(settings.policy))
    config.check()
    return config
