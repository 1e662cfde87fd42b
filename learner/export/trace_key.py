"""What a trace of a module is seen to depend on. Modules with equal keys are likely to share a graph."""

import functools
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from rollmq.learner.export.module_validation import attributes_of
from rollmq.learner.policies.dtypes import as_array
from rollmq.learner.policies.networks import Architecture
from rollmq.learner.torch_internals import hooks_of
from rollmq.schemas.fingerprint import outer_variables
from rollmq.schemas.spaces.layout import Layout

_PLAIN = type(None), int, float, str, np.generic, Architecture


def trace_key(policy: nn.Module, weights: dict[str, np.ndarray]) -> tuple[tuple, list[Any]]:
    """The key, and the objects whose ids are in it.

    It has the structure, the code, and values such as a temperature that users change as they go. So it also shows
    most of the changes that probe rows miss, such as a new limit that those rows do not reach.
    """
    parts: list[Any] = [(name, value.shape, value.dtype) for name, value in weights.items()]
    held = []

    def mark(value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, list | tuple | dict):
            return tuple(map(mark, value.items() if isinstance(value, dict) else value))
        if isinstance(value, Tensor | np.ndarray):
            return hash((as_array(value) if isinstance(value, Tensor) else value).tobytes())
        if isinstance(value, Layout):
            return value.space
        if isinstance(value, FunctionType):
            return value.__code__, *(read for read in _read_by(value) if isinstance(read, _PLAIN))
        if isinstance(value, functools.partial):
            return mark((value.func, value.args, value.keywords))
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return mark(value.__func__)
        held.append(value)
        return id(value)

    kinds: dict[Any, None] = {}  # a set that keeps its order
    for module in policy.modules():
        kinds[type(module)] = None
        attributes = attributes_of(module)
        parts += [type(module), *attributes, *map(mark, attributes.values()), *map(mark, hooks_of(module))]
    for kind in kinds:
        parts.append(vars(kind).get("forward"))
        for base in kind.__mro__[:-2]:
            if not base.__module__.startswith(("torch.", "rollmq.")):
                parts += [(name, mark(value)) for name, value in vars(base).items() if not name.startswith("__")]
    return tuple(parts), held


def _read_by(function: FunctionType) -> list[Any]:
    """Its defaults, and the globals and the enclosed variables that it names."""
    return [*(function.__defaults__ or ()), *(value for _, value in outer_variables(function))]
