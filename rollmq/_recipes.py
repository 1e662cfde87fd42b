"""From a run's settings to what the trainer needs: the algorithm, its settings and its preset."""

import dataclasses
import inspect
import logging
import os
import tomllib
import typing
from importlib import resources
from types import SimpleNamespace
from typing import Any

from rollmq._gathering import convert
from rollmq._settings import TrainSettings
from rollmq.learner.agent import NetworkSettings
from rollmq.learner.algorithms import NAMES, algorithm
from rollmq.learner.devices import usable_device
from rollmq.learner.offpolicy import ReplaySettings
from rollmq.learner.team import Team
from rollmq.learner.trainer import Recipe
from rollmq.schemas.errors import UsageError, suggest
from rollmq.workers.factories import find_policy_factory, import_code

log = logging.getLogger("rollmq")

MAML_EPISODES_PER_TASK = 20
_PARAMETERS = {
    "update": ("agent", "batch", "settings", "context"),
    "optimiser": ("weights", "settings"),
    "prepare": ("agent", "settings"),
}


def presets() -> dict[str, dict[str, Any]]:
    return tomllib.loads(resources.files("rollmq").joinpath("presets.toml").read_text("utf-8"))


def with_preset(env: Any, given: dict[str, Any]) -> dict[str, Any]:
    algo, name = given.get("algo", TrainSettings.algo), env.rpartition(":")[2] if isinstance(env, str) else ""
    if not isinstance(algo, str) or not (preset := convert(TrainSettings, presets().get(algo, {}).get(name, {}))):
        return given
    values = ", ".join(f"{key}={value}" for key, value in (preset | preset.get("set", {})).items() if key != "set")
    log.info("Using the preset for %s on %s, where your own settings win: %s", algo, name, values)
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
    parts = {name: getattr(code, name) for name in _PARAMETERS if hasattr(code, name)}
    for name, part in parts.items():
        try:
            inspect.signature(part).bind(*_PARAMETERS[name])
        except TypeError:
            wanted = f"{name}({', '.join(_PARAMETERS[name])})"
            raise UsageError(
                f"The algorithm's `{name}` is called as {wanted}. In a class, it takes no `self`."
            ) from None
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
    make_policy = find_policy_factory(settings.policy)
    if isinstance(chosen, ReplaySettings):
        _warn_of_waste(chosen, settings)
    device = _device_of_rank(settings) if settings.ranks > 1 else settings.device
    usable_device(device, "--device")
    return Recipe(
        module,
        chosen,
        make_policy,
        settings.seed,
        device,
        settings.threads,
        0 if maml or settings.episodes_per_iteration else settings.steps_per_batch,
        settings.episodes_per_iteration,
        MAML_EPISODES_PER_TASK,
        settings.flush_every_iteration,
        settings.self_play,
        Team(settings.rank, settings.ranks),
    )


def _warn_of_waste(chosen: ReplaySettings, settings: TrainSettings) -> None:
    """None is refused: a run may be resumed for longer, and many agents make more rows than steps."""
    batch = settings.steps_per_batch
    if chosen.warmup >= (steps := settings.iterations * batch if settings.iterations else settings.steps):
        log.warning(
            "The warm-up of %d rows outlasts the run's %d steps, so nothing will be learned", chosen.warmup, steps
        )
    if not settings.episodes_per_iteration and chosen.buffer < batch:
        log.warning("The buffer of %d is smaller than a batch of %d, so most rows will go unused", chosen.buffer, batch)
    if not (settings.episodes_per_iteration or settings.stream) and chosen.n_step > settings.horizon:
        log.warning("n_step is %d, but no transition spans more than --horizon, %d", chosen.n_step, settings.horizon)


def _device_of_rank(settings: TrainSettings) -> str:
    """It first refuses what several ranks cannot do."""
    ranks, objects = settings.ranks, settings.envs // settings.envs_per_instance
    if launched_ranks() != ranks:
        raise UsageError(
            f"This run has {ranks} ranks. Start it with: torchrun --nproc-per-node {ranks} -m -- rollmq train ..."
        )
    if settings.stream or settings.external or settings.episodes_per_iteration or settings.algo == "maml":
        raise UsageError(
            "Ranks take equal shares of steps, so they go with none of --stream, --external, "
            "--episodes-per-iteration and --algo maml. For an overlap, use --lag."
        )
    if objects % ranks:
        raise UsageError(f"{objects} envs cannot be shared evenly among {ranks} ranks. Change --envs.")
    if os.environ.get("LOCAL_WORLD_SIZE") != str(ranks) and not settings.insecure:
        raise UsageError("torch's traffic between machines has no key. On a network that you trust, add --insecure.")
    return f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if settings.device == "cuda" else settings.device


def launched_ranks() -> int:
    """How many processes torchrun has started."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() and os.environ.get("RANK", "").isdecimal() else 1
