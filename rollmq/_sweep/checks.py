"""Tries a plan's settings as `rollmq train` would, so that a mistake shows before any training."""

import contextlib
import difflib
import inspect
import itertools
import logging
import math
import random
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from msgspec.structs import replace

from rollmq._api.training import training_run
from rollmq._config.algorithm_lookup import BUILT_IN_ALGORITHMS
from rollmq._config.evaluation import planned_steps, sampling_beside
from rollmq._sweep.config_file import to_toml
from rollmq._sweep.records import Plan
from rollmq._sweep.space import Range, Values, canonical, describe, with_values
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import UsageError, suggest
from rollmq.schemas.settings import TrainSettings
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.godot.command import Options, read_options
from rollmq.workers.envs.godot.env import GameSource

log = logging.getLogger("rollmq")

COMBINATIONS = 32  # the most that are tried for one value
_NAMED_BY_WORKERS = {"wrappers", "policy"}  # the second only with --worker-device
_SWITCHES_OF_METRICS = {"eval": ("eval_every", "--eval-every"), "info": ("info_keys", "--info-key")}
_SWITCHES_OF_METRICS |= {"episode": ("episode_keys", "--episode-key")}
_USUAL_METRICS = [prefix + name for prefix in ("", "eval/") for name in ("mean_return", "mean_length", "success_rate")]


class Checked(NamedTuple):
    plan: Plan
    most_envs: int  # that a trial can have
    warnings: list[str]


def check_plan(plan: Plan, of_this_start: Mapping[str, Any]) -> Checked:
    """Each choice, and each end of a range, must be usable with some values of the other settings."""
    with _kept_warnings() as warnings:
        plan = _with_fractions(plan, _Trier(plan, of_this_start))
        trier = _Trier(plan, of_this_start)
        samples = {name: dimension.samples() for name, dimension in plan.space.items()}
        unusable = [
            (name, value)
            for name, values in samples.items()
            for value in values
            if not any(
                isinstance(trier.attempt(one), TrainerConfig) for one in _combinations(samples | {name: [value]})
            )
        ]
        if unusable:
            raise _blame(unusable, samples, trier)
        for values in _combinations(samples):
            trier.attempt(values)
    configs = [found for _, found in trier.whole_combinations() if isinstance(found, TrainerConfig)]
    usable = [config.settings for config in configs]
    for values, error in [pair for pair in trier.whole_combinations() if isinstance(pair[1], UsageError)][:1]:
        warnings.append(f"Some trials may fail. One with {describe(values)} would: {error}")
    warnings += [
        f"Ignoring the base setting {name}: the space has it" for name in plan.space if _is_in_base(name, plan)
    ]
    _check_metric(plan, configs)
    plan = _with_same_evaluation(plan, usable)
    for name in sorted(plan.space.keys() & _NAMED_BY_WORKERS) if of_this_start.get("redis") else ():
        if name == "wrappers" or any(settings.worker_device for settings in usable):
            raise UsageError(
                f"A fleet's workers import only what their own command lines name, so {name} must be the same in all "
                "trials. Take it out of the space, or leave out --redis."
            )
    if plan.env and of_this_start.get("workers") != 0:
        for wrappers in dict.fromkeys(settings.wrappers for settings in usable):
            source = resolve(plan.env, {}, wrappers=wrappers).source
        _check_env_arguments(plan, source, any(settings.envs_per_instance > 1 for settings in usable))
    return Checked(plan, max(settings.envs for settings in usable), list(dict.fromkeys(warnings))[:10])


class _Trier:
    def __init__(self, plan: Plan, of_this_start: Mapping[str, Any]) -> None:
        self._plan, self._settings = plan, {**plan.base, **of_this_start, "seed": plan.seeds[-1]}
        self._outcomes: dict[str, tuple[Values, TrainerConfig | UsageError]] = {}

    def attempt(self, values: Values) -> TrainerConfig | UsageError:
        if (key := canonical(values)) not in self._outcomes:
            try:
                as_a_run_reads_them = tomllib.loads(to_toml(with_values(self._settings, values)))
                self._outcomes[key] = values, training_run(self._plan.env, as_a_run_reads_them).plan.config
            except UsageError as error:
                self._outcomes[key] = values, error
        return self._outcomes[key][1]

    def whole_combinations(self) -> list[tuple[Values, TrainerConfig | UsageError]]:
        return [pair for pair in self._outcomes.values() if len(pair[0]) == len(self._plan.space)]


def _combinations(samples: Mapping[str, list[Any]]) -> Iterator[Values]:
    if math.prod(map(len, samples.values())) <= COMBINATIONS:
        return (dict(zip(samples, values, strict=True)) for values in itertools.product(*samples.values()))
    generator = random.Random(0)
    return ({name: generator.choice(values) for name, values in samples.items()} for _ in range(COMBINATIONS))


def _blame(unusable: list[tuple[str, Any]], samples: Mapping[str, list[Any]], trier: _Trier) -> UsageError:
    """One wrong setting makes all others unusable too, so look for one that fails by itself."""
    of_base = trier.attempt({})
    for name, value in unusable:
        if isinstance(error := trier.attempt({name: value}), UsageError) and str(error) != str(of_base):
            return UsageError(f"The space allows {describe({name: value})}, which no run can have. {error}")
    if isinstance(of_base, UsageError):
        return of_base
    name, value = unusable[0]
    values = next(_combinations({**samples, name: [value]}))
    return UsageError(
        f"The space allows {describe({name: value})}, which does not go with its other settings. "
        f"With {describe(values)}: {trier.attempt(values)}"
    )


def _with_fractions(plan: Plan, trier: _Trier) -> Plan:
    """From 0 to 1 means more than those two numbers, if the setting takes fractions."""
    space, samples = dict(plan.space), {name: dimension.samples() for name, dimension in plan.space.items()}
    for name, span in plan.space.items():
        if name.startswith("set.") and isinstance(span, Range) and span.is_whole and not span.step:
            outcomes = map(trier.attempt, _combinations(samples | {name: [span.low + 0.5]}))
            if any(isinstance(outcome, TrainerConfig) for outcome in outcomes):
                space[name] = replace(span, low=float(span.low), high=float(span.high))
    return replace(plan, space=space)


def _is_in_base(name: str, plan: Plan) -> bool:
    setting, dot, key = name.partition(".")
    return key in plan.base.get(setting, {}) if dot else setting in plan.base


def _with_same_evaluation(plan: Plan, usable: list[TrainSettings]) -> Plan:
    """The number of its envs decides which episodes an evaluation plays, and by default follows --envs."""
    counts = {sampling_beside(settings).envs for settings in usable if settings.eval_every}
    if len(counts) < 2:
        return plan
    step = math.lcm(*(settings.envs_per_instance for settings in usable))
    return replace(plan, base=plan.base | {"eval_envs": max(min(counts) // step, 1) * step})


def _check_metric(plan: Plan, configs: list[TrainerConfig]) -> None:
    group, slash, _ = plan.metric.partition("/")
    own_algorithm = any(config.settings.algo not in BUILT_IN_ALGORITHMS for config in configs)
    close = difflib.get_close_matches(plan.metric, _USUAL_METRICS, 1, 0.9)
    if close and plan.metric not in _USUAL_METRICS and (group == "eval" or not (own_algorithm or slash)):
        raise UsageError(f"No run would report --metric {plan.metric}. Did you mean {close[0]!r}?")
    if group == "eval" and all((one.settings.eval_every or 0) > planned_steps(one) for one in configs):
        raise UsageError("Every run would end before its first evaluation, and so have no score. Lower --eval-every.")
    if slash and group in _SWITCHES_OF_METRICS:
        setting, flag = _SWITCHES_OF_METRICS[group]
        if not (plan.base.get(setting) or setting in plan.space):
            raise UsageError(f"No run would report --metric {plan.metric}. Add {flag}.")


def _check_env_arguments(plan: Plan, source: Any, vectorised: bool) -> None:
    """It builds no env, so it can check the names of arguments only where a signature lists them all."""
    names = [name.removeprefix("env_args.") for name in plan.space if name.startswith("env_args.")]
    names += plan.base.get("env_args", {})
    known: set[str] = set()
    if isinstance(source, GameSource):
        read_options(plan.base.get("env_args", {}))
        source = Options
    if not names or (isinstance(source, EnvSpec) and (vectorised or not source.entry_point)):
        return
    try:
        if isinstance(source, EnvSpec):
            known = inspect.signature(gymnasium.make).parameters.keys() - {"id", "kwargs"}
            source = load_env_creator(source.entry_point) if isinstance(source.entry_point, str) else source.entry_point
        parameters = inspect.signature(source).parameters
    except (ImportError, ValueError, gymnasium.error.Error):
        return  # the first run says what is missing
    known |= parameters.keys()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in sorted(set(names) - known):
            advice = suggest(name, parameters) if parameters else "It takes none."
            raise UsageError(f"{plan.env} takes no argument {name!r}. {advice}")


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextlib.contextmanager
def _kept_warnings() -> Iterator[list[str]]:
    """Each attempt would repeat them."""
    keeper, before = _Keeper(), (log.handlers, log.propagate)
    log.handlers, log.propagate = [keeper], False
    try:
        yield keeper.messages
    finally:
        log.handlers, log.propagate = before
