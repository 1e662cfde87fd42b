"""State of an env that outlives a seeded reset. Replay goes back only to such a reset, and so cannot restore it."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rollmq.workers.user_code.source_files import SourceFiles, read

_NUMBERS = int, float, np.integer, np.floating


def normalisers(classes: Sequence[type]) -> tuple[str, ...]:
    """The names of Gymnasium's wrappers that keep running statistics."""
    names = (kind.__name__ for kind in classes if kind.__module__.startswith("gymnasium."))
    return tuple(name for name in names if name in ("NormalizeObservation", "NormalizeReward"))


def numeric_attributes(layers: Iterable[Any]) -> dict[str, Any]:
    """Those of an env and of its wrappers, apart from the usual wrappers, which count only for their statistics."""
    return {
        name: value
        for layer in layers
        if not type(layer).__module__.startswith(("gymnasium.wrappers.", "stable_baselines3.common.monitor"))
        for name, value in getattr(layer, "__dict__", {}).items()
        if isinstance(value, _NUMBERS) and value == value and name != "_np_random_seed"
    }


def lasting_counters(classes: Sequence[type], files: SourceFiles) -> tuple[str, ...]:
    """Attributes that the user's classes add to and read, and that only `__init__` sets, as for a curriculum."""
    names = {base.__name__ for kind in classes for base in kind.__mro__}
    uses: set[tuple[str, str]] = set()
    for path in files.paths:
        for name, found in _attribute_uses(read(path).tree).items():
            uses |= found if name in names else set()
    counted = {name for name, use in uses if use == "added to"}
    return tuple(sorted(name for name in counted if (name, "read") in uses and (name, "set") not in uses))


@functools.lru_cache(256)
def _attribute_uses(tree: ast.Module) -> dict[str, set[tuple[str, str]]]:
    """For each class, how its methods other than `__init__` use the attributes of `self`."""
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return {
        kind.name: {
            use for method in kind.body if getattr(method, "name", "__init__") != "__init__" for use in _uses(method)
        }
        for kind in classes
    }


def _uses(method: ast.stmt) -> Iterator[tuple[str, str]]:
    added_to = {node.target for node in ast.walk(method) if isinstance(node, ast.AugAssign)}
    for node in ast.walk(method):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            yield node.attr, "added to" if node in added_to else "read" if isinstance(node.ctx, ast.Load) else "set"
