"""From the settings `algo`, `set` and `policy` to an algorithm with its hyperparameters."""

import importlib
from collections.abc import Collection
from typing import Any

from rollmq._config.loading import convert
from rollmq.learner.algorithms.common.interface import Algorithm
from rollmq.learner.native.engine import native_algorithm
from rollmq.learner.training.algorithm_checks import algorithm_of
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.learner.training.unused_hyperparameters import NETWORK_SHAPE
from rollmq.schemas.errors import UsageError, sentence, suggest
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.user_code.importing import find_policy_factory, import_code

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
    if not (preset := _preset(find_algorithm(given.get("algo", TrainSettings.algo)), env)):
        return given
    return preset | given | {"set": preset.get("set", {}) | own_hyperparameters(given)}


def own_hyperparameters(given: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in given.get("set", {}).items()}


def preset_notice(env: Any, config: TrainerConfig, not_in_force: Collection[str]) -> str:
    """Says which values of a preset a new run has, or that there is no preset."""
    settings, presets = config.settings, config.algorithm.presets
    algo = settings.algo if isinstance(settings.algo, str) else "this algorithm"
    if not (preset := _preset(config.algorithm, env)):
        notice = f"There is no preset for {algo} on {env if isinstance(env, str) else 'this env'}, so defaults apply"
        advice = f"It has one where ENV is {', '.join(presets)}. To use one here, pass the values that its run prints"
        return f"{notice}. {advice}" if presets else notice
    # With --policy, only SAC's critics still have the built-in network's shape.
    hidden = {*not_in_force, *(NETWORK_SHAPE if settings.policy and algo != "sac" else ())}
    values = {key: value for key, value in preset.items() if key != "set" and key not in hidden}
    values |= {key: value for key, value in preset.get("set", {}).items() if key not in {*hidden, *config.asked}}
    listed = ", ".join(f"{key}={value}" for key, value in values.items()) or "your settings replace all of its values"
    return f"Using the preset for {algo} on {_env_id(env)}: {listed}"


def _preset(algorithm: Algorithm, env: Any) -> dict[str, Any]:
    return convert(TrainSettings, algorithm.presets.get(_env_id(env), {}), f"The preset for {_env_id(env)}: ")


def _env_id(env: Any) -> str:
    return env.rpartition(":")[2] if isinstance(env, str) else ""


def hyperparameters_for(algorithm: Algorithm, settings: TrainSettings) -> Any:
    where = f"--set{' or the stored settings' if settings.resume else ''}, for {settings.algo}: "
    try:
        return algorithm.settings(**convert(algorithm.settings, settings.set, where))
    except (AssertionError, ValueError) as error:  # from the algorithm's own `__post_init__`
        raise UsageError(sentence(f"{where}{error}")) from error


def trainer_config(settings: TrainSettings, asked: Collection[str] = ()) -> TrainerConfig:
    algorithm = find_algorithm(settings.algo)
    if settings.engine == "native":
        algorithm = native_algorithm(algorithm, settings)
    hyperparameters = hyperparameters_for(algorithm, settings)
    config = TrainerConfig(settings, algorithm, hyperparameters, find_policy_factory(settings.policy), frozenset(asked))
    config.check()
    return config
