"""From a module, or a class, to a checked `Algorithm`."""

import dataclasses
import inspect
import logging
import typing
from typing import Any

from rollmq.learner.algorithms.common.hyperparameters import NetworkSettings, ReplaySettings
from rollmq.learner.algorithms.common.interface import Algorithm, default_optimiser
from rollmq.schemas.errors import UsageError

log = logging.getLogger("rollmq")

_PARAMETERS = {
    "update": ("agent", "batch", "settings", "context"),
    "optimiser": ("weights", "settings"),
    "prepare": ("agent", "settings"),
}


def algorithm_of(code: Any, name: Any) -> Algorithm:
    """`code` declares an `ALGORITHM`, or has `Settings` and `update` and perhaps `optimiser` and `prepare`."""
    if not isinstance(algorithm := getattr(code, "ALGORITHM", None), Algorithm):
        parts: dict[str, Any] = {"update": None} | {
            part: getattr(code, part) for part in _PARAMETERS if hasattr(code, part)
        }
        settings: Any = getattr(code, "Settings", None)
        algorithm = Algorithm(settings=settings, **parts)
    for part in ("optimiser", "prepare"):
        if callable(getattr(code, part, None)) and getattr(algorithm, part) is getattr(Algorithm, part):
            log.warning("The algorithm %s does not use its function `%s`. Pass it to `Algorithm`", name, part)
    settings = algorithm.settings
    if not (callable(algorithm.update) and isinstance(settings, type) and dataclasses.is_dataclass(settings)):
        raise UsageError(f"The algorithm {name} needs a dataclass `Settings` and a function `update`.")
    settings = _with_network_settings(settings)
    _check_signatures(algorithm)
    if algorithm.optimiser is default_optimiser and not hasattr(settings, "lr"):
        raise UsageError("An algorithm without an `optimiser` of its own gets Adam, so its `Settings` need an `lr`.")
    if algorithm.sampling.replay_buffer and not issubclass(settings, ReplaySettings):
        raise UsageError("An algorithm with a replay buffer needs `Settings` that derive from `ReplaySettings`.")
    return dataclasses.replace(algorithm, settings=settings)


def _with_network_settings(own: Any) -> type:
    """A subclass that has the fields of `NetworkSettings` too, and types in place of any annotations that are text.

    A value in the class's body is the default even where its annotation, or the class's decorator, was forgotten.
    """
    hints: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for source in (NetworkSettings, own):
        hints |= typing.get_type_hints(source, include_extras=True)
        defaults |= {one.name: one.default for one in dataclasses.fields(source)}
    forgotten = [name for name in hints if name not in {*defaults, *own.__dataclass_fields__} and hasattr(own, name)]
    fields = []
    for name in [*defaults, *(name for name in forgotten if typing.get_origin(hints[name]) is not typing.ClassVar)]:
        if not hasattr(own, name) or inspect.isdatadescriptor(default := getattr(own, name)):  # as with `slots=True`
            default = defaults[name]
        if default is dataclasses.MISSING:
            raise UsageError(f"Give {name!r}, in the algorithm's `Settings`, a plain default.")
        fields.append((name, hints[name], default))
    return dataclasses.make_dataclass("Settings", fields, bases=(own,), frozen=own.__dataclass_params__.frozen)


def _check_signatures(algorithm: Algorithm) -> None:
    for name, parameters in _PARAMETERS.items():
        try:
            if (part := getattr(algorithm, name)) is not None:
                inspect.signature(part).bind(*parameters)
        except TypeError:
            call = f"{name}({', '.join(parameters)})"
            raise UsageError(f"The algorithm's `{name}` is called as {call}. In a class, it takes no `self`.") from None
