"""Observations and actions as JSON: nested as their space is, with each array as lists or as base64 of its bytes."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces.containers import CONTAINER_KINDS
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.spaces.leaves import Leaf


def read_value(layout: Layout, value: Any, *batch_shape: int) -> Arrays:
    """From JSON or from Python. The arrays are finite, and may share the value's memory."""
    try:
        return [_read_leaf(leaf, _part(leaf, value), batch_shape) for leaf in layout.leaves]
    except SpaceError as error:
        raise SpaceError(f"{error}{stack_advice(layout, value, *batch_shape)}") from None


def stack_advice(layout: Layout, value: Any, *batch_shape: int) -> str:
    """What to add to an error about a value that looks like one frame of a stacked observation."""
    for leaf in layout.leaves:
        with contextlib.suppress(SpaceError, ValueError, TypeError, RuntimeError):
            may_be_stack = leaf.name.startswith("obs") and len(leaf.shape) >= (1 if leaf.categorical else 2)
            if may_be_stack and np.shape(_part(leaf, value)) == (*batch_shape, *leaf.shape[1:]):
                count = leaf.shape[0]
                return (
                    f". A policy that was trained with --frame-stack {count} takes the last {count} observations along "
                    "a new first axis, oldest first"
                )
    return ""


def read_action(layout: Layout, value: Any, *batch_shape: int) -> Arrays:
    """A Box action may lie outside its bounds, as a sample does."""
    arrays = read_value(layout, value, *batch_shape)
    for leaf, array in zip(layout.leaves, arrays, strict=True):
        if leaf.forbids(array):
            raise SpaceError(f"{leaf.name} is {array.tolist()!r:.80}, which is outside its space")
    return arrays


def write_value(layout: Layout, arrays: Arrays, packed: bool = False) -> Any:
    """One value. `packed` chooses base64, which is smaller and quicker."""
    parts = (base64.b64encode(array.tobytes()).decode() if packed else array.tolist() for array in arrays)
    return _nest(layout.space, parts)


def json_annotation(space: Space) -> Any:
    """The type that validates a value. NumPy must not see text among numbers, or it would widen every entry."""
    if container := CONTAINER_KINDS.get(space.kind):
        return container.json_annotation(space.keys, [json_annotation(child) for child in space.children])
    array: Any = int | float | bool
    for _ in space.shape:
        array = list[array]
    return array | str


def _nest(space: Space, parts: Iterator[Any]) -> Any:
    if not space.children:
        return next(parts)
    return CONTAINER_KINDS[space.kind].nest_json(space.keys, [_nest(child, parts) for child in space.children])


def _part(leaf: Leaf, value: Any) -> Any:
    try:
        for key in leaf.path:
            if isinstance(value, str):
                raise TypeError
            value = value[str(key) if isinstance(value, dict) and key not in value else key]
    except (LookupError, TypeError):
        raise SpaceError(f"{leaf.name} is in the space but missing from the value") from None
    return value


def _read_leaf(leaf: Leaf, part: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(part, str):
        try:
            part = np.frombuffer(base64.b64decode(part, validate=True), leaf.dtype).reshape((*batch_shape, *leaf.shape))
        except ValueError:
            wanted = f"{leaf.dtype} values of shape {(*batch_shape, *leaf.shape)}"
            raise SpaceError(f"{leaf.name} is the text {part!r:.40}, which is not base64 of {wanted}") from None
    array = leaf.cast(part, *batch_shape)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise SpaceError(f"{leaf.name} holds NaN or infinity")
    return array
