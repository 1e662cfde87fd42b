"""Observations and actions as JSON: nested as their space is, with each array as lists or as base64 of its bytes.

A text is a string, and a sequence is a list of its items.
"""

import base64
import binascii
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces.containers import CONTAINER_KINDS
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.layout import Arrays, Layout, Part
from rollmq.schemas.spaces.leaves import Leaf, TextLeaf


@functools.lru_cache(64)
def plain_leaf(layout: Layout) -> Leaf | None:
    """The leaf of a space that is one array of numbers. Most are, and their values take a shorter way."""
    return None if layout.space.children or layout.varies else layout.leaves[0]


def read_value(layout: Layout, value: Any, *batch_shape: int) -> Arrays:
    """From JSON or from Python. The arrays are finite, and may share the value's memory.

    Only a Box may lie outside its bounds, as a sampled action does.
    """
    try:
        if leaf := plain_leaf(layout):
            return [_read_leaf(leaf, value, batch_shape)]
        return _read(layout, value, batch_shape)
    except SpaceError as error:
        raise SpaceError(f"{error}{stack_advice(layout, value, *batch_shape)}") from None


def stack_advice(layout: Layout, value: Any, *batch_shape: int) -> str:
    """What to add to an error about a value that looks like one frame of a stacked observation."""
    for leaf in (part for part in layout.parts if isinstance(part, Leaf)):
        with contextlib.suppress(SpaceError, ValueError, TypeError, RuntimeError):
            may_be_stack = leaf.name.startswith("obs") and len(leaf.shape) >= (1 if leaf.categorical else 2)
            if may_be_stack and np.shape(_part(leaf, value)) == (*batch_shape, *leaf.shape[1:]):
                count = leaf.shape[0]
                return (
                    f". A policy that was trained with --frame-stack {count} takes the last {count} observations along "
                    "a new first axis, oldest first"
                )
    return ""


def write_value(layout: Layout, arrays: Arrays, packed: bool = False) -> Any:
    """One value. `packed` chooses base64, which is smaller and quicker."""
    if packed and plain_leaf(layout):
        return binascii.b2a_base64(arrays[0].tobytes(), newline=False).decode()
    return _nest(layout.space, (_write(part, arrays[span], packed) for part, span in layout.spans))


def write_values(layout: Layout, arrays: Arrays) -> list[Any]:
    """A value for each row."""
    if plain_leaf(layout):
        return arrays[0].tolist()
    return [write_value(layout, [array[index] for array in arrays]) for index in range(len(arrays[0]))]


def _write(part: Part, arrays: Arrays, packed: bool) -> Any:
    array, *items = arrays
    if not isinstance(part, Leaf):
        return [write_value(part.item, [leaf[index] for leaf in items], packed) for index in np.flatnonzero(array)]
    if packed and not isinstance(part, TextLeaf):
        return base64.b64encode(array.tobytes()).decode()
    return part.readable(array).tolist()


def json_annotation(space: Space) -> Any:
    """The type that validates a value. NumPy must not see text among numbers, or it would widen every entry."""
    if container := CONTAINER_KINDS.get(space.kind):
        return container.json_annotation(space.keys, [json_annotation(child) for child in space.children])
    if space.kind == "sequence":
        return list[json_annotation(space.children[0])]  # type: ignore[misc]
    if space.kind == "text":
        return str
    array: Any = int | float | bool
    for _ in space.shape:
        array = list[array]
    return array | str


def _nest(space: Space, parts: Iterator[Any]) -> Any:
    if space.kind not in CONTAINER_KINDS:
        return next(parts)
    return CONTAINER_KINDS[space.kind].nest_json(space.keys, [_nest(child, parts) for child in space.children])


def _part(leaf: Part, value: Any) -> Any:
    try:
        for key in leaf.path:
            if isinstance(value, str):
                raise TypeError
            value = value[str(key) if isinstance(value, dict) and key not in value else key]
    except (LookupError, TypeError):
        raise SpaceError(f"{leaf.name} is in the space but missing from the value") from None
    return value


def _read(layout: Layout, value: Any, batch_shape: tuple[int, ...] = ()) -> Arrays:
    arrays = []
    for part in layout.parts:
        if isinstance(part, Leaf):
            arrays.append(_read_leaf(part, _part(part, value), batch_shape))
        else:
            padded = part.flatten(_part(part, value), *batch_shape, read=functools.partial(_read, part.item))
            arrays += map(_usable, part.leaves, padded)
    return arrays


def _read_leaf(leaf: Leaf, part: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
    if isinstance(part, str) and not isinstance(leaf, TextLeaf):
        try:
            data = binascii.a2b_base64(part, strict_mode=True)
            array = np.frombuffer(data, leaf.dtype).reshape(batch_shape + leaf.shape)
        except ValueError:
            wanted = f"{leaf.dtype} values of shape {(*batch_shape, *leaf.shape)}"
            raise SpaceError(f"{leaf.name} is the text {part!r:.40}, which is not base64 of {wanted}") from None
        return _usable(leaf, array)
    return _usable(leaf, leaf.cast(part, *batch_shape))


def _usable(leaf: Leaf, array: np.ndarray) -> np.ndarray:
    if not leaf.continuous and leaf.forbids(array):
        raise SpaceError(f"{leaf.name} is {array.tolist()!r:.80}, which is outside its space")
    if array.ndim == 1 and len(array) <= 32 and math.isfinite(sum(array.tolist())):  # quicker than NumPy's calls
        return array
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise SpaceError(f"{leaf.name} holds NaN or infinity")
    return array
