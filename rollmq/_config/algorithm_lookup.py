"""From the settings `algo`, `set` and `policy` to an algorithm with its hyperparameters."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rollmq._config.loading import convert
from rollmq._imports import import_late
from rollmq.learner.algorithms import defaults
from rollmq.learner.algorithms.common.interface import Algorithm
from rollmq.learner.native import support
from rollmq.learner.training.algorithm_checks import algorithm_of
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.learner.training.unused_hyperparameters import NETWORK_SHAPE
from rollmq.schemas.errors import UsageError, sentence, suggest
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.user_code.importing import find_policy_factory, import_code, with_policy_arguments

BUILT_IN_ALGORITHMS = ("ppo", "a2c", "impala", "dqn", "sac", "maml")


def find_algorithm(algo: Any) -> Algorithm:
    """From the name of a built-in one, the path or name of a module, or a module or class itself."""
    if not isinstance(algo, str):
        return algorithm_of(algo, algo)
    if algo in BUILT_IN_ALGORITHMS:
        return algorithm_of(import_late(f"rollmq.learner.algorithms.{algo}"), algo)
    if "." not in algo:
        advice = suggest(algo, BUILT_IN_ALGORITHMS)
        raise UsageError(f"Unknown algorithm {algo!r}. {advice} One of your own is path/to/file.py.")
    return algorithm_of(import_code(algo), algo)


def with_preset(env: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given, over those that the algorithm has for this env."""
    algo = given.get("algo", TrainSettings.algo)
    without_torch = isinstance(algo, str) and algo in defaults.PRESETS
    if not (preset := _preset(defaults.PRESETS[algo] if without_torch else find_algorithm(algo).presets, env)):
        return given
    return preset | given | {"set": preset.get("set", {}) | own_hyperparameters(given)}


def own_hyperparameters(given: dict[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in given.get("set", {}).items()}


def preset_notice(env: Any, config: TrainerConfig, not_in_force: Collection[str]) -> str:
    """Says which values of a preset a new run has, or that there is no preset."""
    settings, presets = config.settings, config.algorithm.presets
    algo = settings.algo if isinstance(settings.algo, str) else "this algorithm"
    if not (preset := _preset(presets, env)):
        notice = f"There is no preset for {algo} on {env if isinstance(env, str) else 'this env'}, so defaults apply"
        advice = f"It has one where ENV is {', '.join(presets)}. To use one here, pass the values that its run prints"
        return f"{notice}. {advice}" if presets else notice
    # With --policy, only SAC's critics still have the built-in network's shape.
    hidden = {*not_in_force, *(NETWORK_SHAPE if settings.policy and algo != "sac" else ())}
    values = {key: value for key, value in preset.items() if key != "set" and key not in hidden}
    values |= {key: value for key, value in preset.get("set", {}).items() if key not in {*hidden, *config.asked}}
    listed = ", ".join(f"{key}={value}" for key, value in values.items()) or "your settings replace all of its values"
    return f"Using the preset for {algo} on {_env_id(env)}: {listed}"


def _preset(presets: Mapping[str, Any], env: Any) -> dict[str, Any]:
    return convert(TrainSettings, presets.get(_env_id(env), {}), f"The preset for {_env_id(env)}: ")


def _env_id(env: Any) -> str:
    return env.rpartition(":")[2] if isinstance(env, str) else ""


def hyperparameters_for(algorithm: Algorithm, settings: TrainSettings) -> Any:
    where = f"--set{' or the stored settings' if settings.resume else ''}, for {settings.algo}: "
    try:
        return algorithm.settings(**convert(algorithm.settings, settings.set, where))
    except (AssertionError, ValueError) as error:  # from the algorithm's own `__post_init__`
        raise UsageError(sentence(f"{where}{error}")) from error


def trainer_config(settings: TrainSettings, asked: Collection[str] = ()) -> TrainerConfig:
    """Chooses the engine, as far as that can be done without the env's spaces."""
    obstacle = (
        "" if settings.engine == "torch" else support.obstacle_in_settings(settings) or support.obstacle_in_install()
    )
    if settings.engine != "torch" and not obstacle:
        config = _native_config(settings, frozenset(asked))
        obstacle = support.obstacle_in_recurrence(config.hyperparameters.recurrent)
    if obstacle and settings.engine == "native":
        raise support.refusal(obstacle)
    if obstacle or settings.engine == "torch":
        config = _torch_config(settings, frozenset(asked), obstacle)
    config.check()
    return config


def _native_config(settings: TrainSettings, asked: frozenset[str]) -> TrainerConfig:
    from rollmq.learner.native.engine import native_algorithm
    from rollmq.native._kernels import INSTRUCTIONS

    algorithm, chosen_here = native_algorithm(settings.algo), settings.engine == "auto"
    reason = "it has this algorithm and network" if chosen_here else _why_given(settings)
    return TrainerConfig(
        replace(settings, engine="native"),
        algorithm,
        hyperparameters_for(algorithm, settings),
        asked=asked,
        engine_notice=f"Using the native engine ({INSTRUCTIONS}), because {reason}",
        with_torch=partial(_torch_config, settings, asked) if chosen_here else None,
    )


def _torch_config(settings: TrainSettings, asked: frozenset[str], obstacle: str) -> TrainerConfig:
    import_late("rollmq.learner.training.torch_engine")
    algorithm, reason = (
        find_algorithm(settings.algo),
        f"the native one {obstacle}" if obstacle else _why_given(settings),
    )
    factory = find_policy_factory(settings.policy)
    return TrainerConfig(
        replace(settings, engine="torch"),
        algorithm,
        hyperparameters_for(algorithm, settings),
        factory and with_policy_arguments(factory, settings.policy_args),
        asked,
        engine_notice=f"Using the torch engine, because {reason}",
    )


def _why_given(settings: TrainSettings) -> str:
    return "--engine or the folder of the resumed run names it" if settings.resume else "--engine names it"
