"""From a run's settings to what the trainer needs: the algorithm, its settings and its preset."""

import dataclasses
import logging
import tomllib
import typing
from importlib import resources
from types import SimpleNamespace
from typing import Any

from torch.nn import Module

from rollmq._settings import TrainSettings, convert
from rollmq.learner.agent import NetworkSettings
from rollmq.learner.algorithms import NAMES, algorithm
from rollmq.learner.trainer import Recipe, check_device
from rollmq.schemas.errors import UsageError, suggest
from rollmq.workers.factories import find_callable, import_code

log = logging.getLogger("rollmq")

MAML_EPISODES_PER_TASK = 20


def presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(resources.files("rollmq").joinpath("presets.toml").read_text("utf-8"))


def with_preset(env: Any, given: dict[str, Any]) -> dict[str, Any]:
    algo, name = given.get("algo", TrainSettings.algo), env.rpartition(":")[2] if isinstance(env, str) else ""
    if not isinstance(algo, str) or not (preset := convert(TrainSettings, presets().get(algo, {}).get(name, {}))):
        return given
    log.info("Using the preset for %s on %s; your own settings win", algo, name)
    own = {key.replace("-", "_"): value for key, value in given.get("set", {}).items()}
    return preset | given | {"set": preset.get("set", {}) | own}


def find_algorithm(algo: Any) -> Any:
    if isinstance(algo, str) and algo in NAMES:
        return algorithm(algo)
    if isinstance(algo, str) and "." not in algo:
        raise UsageError(f"Unknown algorithm {algo!r}. {suggest(algo, NAMES)} One of your own is path/to/file.py.")
    code = import_code(algo) if isinstance(algo, str) else algo
    own = getattr(code, "Settings", None)
    if not callable(getattr(code, "update", None)) or not (isinstance(own, type) and dataclasses.is_dataclass(own)):
        raise UsageError(f"The algorithm {algo} needs a dataclass `Settings` and a function `update`.")
    hints = typing.get_type_hints(own, include_extras=True)
    if lacking := [name for name in hints if not hasattr(own, name)]:
        raise UsageError(f"Give {lacking[0]!r}, in the algorithm's `Settings`, a plain default.")
    fields = [(name, hint, getattr(own, name)) for name, hint in hints.items()]
    settings = dataclasses.make_dataclass("Settings", fields, bases=(NetworkSettings,), frozen=True)
    parts = {name: getattr(code, name) for name in ("update", "optimiser", "prepare") if hasattr(code, name)}
    if "optimiser" not in parts and "lr" not in hints:
        raise UsageError("An algorithm without an `optimiser` of its own gets Adam, so its `Settings` need an `lr`.")
    return SimpleNamespace(Settings=settings, **parts)


def recipe_for(settings: TrainSettings) -> Recipe:
    module = find_algorithm(settings.algo)
    chosen = module.Settings(**convert(module.Settings, settings.set, f"--set, for {settings.algo}: "))
    maml = settings.algo == "maml"
    if maml and (settings.tasks is None or settings.agent_policies or settings.self_play):
        raise UsageError("--algo maml needs --tasks, and takes neither --agent-policy nor --self-play.")
    if settings.external and (
        maml or settings.episodes_per_iteration or settings.self_play or settings.flush_every_iteration
    ):
        raise UsageError(
            "Outside simulators begin and end their own episodes, so --external takes none of --algo maml, "
            "--episodes-per-iteration, --flush-every-iteration and --self-play."
        )
    if maml and (settings.lag or settings.stream):
        raise UsageError("MAML samples with the weights that it has just adapted. Leave out --lag and --stream.")
    if settings.stream and settings.episodes_per_iteration:
        raise UsageError(
            "Whole episodes wait for the slowest slot. Give --stream or --episodes-per-iteration, not both."
        )
    if settings.self_play and settings.agent_policies:
        raise UsageError("--self-play is for agents that share one policy. Leave out --agent-policy.")
    make_policy = find_callable(settings.policy) if isinstance(settings.policy, str) else settings.policy
    if make_policy is not None and (isinstance(make_policy, Module) or not callable(make_policy)):
        raise UsageError("`policy` is a function or class that builds a module from the observation and action spaces.")
    check_device(settings.device)
    return Recipe(
        module,
        chosen,
        make_policy,
        settings.seed,
        settings.device,
        settings.threads,
        0 if maml or settings.episodes_per_iteration else settings.steps_per_batch,
        settings.episodes_per_iteration,
        MAML_EPISODES_PER_TASK,
        settings.flush_every_iteration,
        settings.self_play,
    )
