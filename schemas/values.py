"""Observations and actions as JSON: nested as their space is, with each array as lists or as base64 of its bytes."""

import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.messages import Space
from rollmq.schemas.spaces import Arrays, Layout, Leaf


def read_value(layout: Layout, value: Any, *lead: int) -> Arrays:
    """From JSON or from Python. The arrays are finite, and may share the value's memory."""
    return [_read_leaf(leaf, _part(leaf, value), lead) for leaf in layout.leaves]


def read_action(layout: Layout, value: Any, *lead: int) -> Arrays:
    """A Box's may lie outside its bounds, as a sample does."""
    arrays = read_value(layout, value, *lead)
    for leaf, array in zip(layout.leaves, arrays, strict=True):
        if leaf.kind != "box" and leaf.outside(array):
            raise SpaceError(f"{leaf.name} is {array.tolist()!r:.80}, which is outside its space")
    return arrays


def write_value(layout: Layout, arrays: Arrays, packed: bool = False) -> Any:
    """One value. `packed` chooses base64, which is smaller and quicker."""
    parts = (base64.b64encode(array.tobytes()).decode() if packed else array.tolist() for array in arrays)
    return _nest(layout.space, parts)


def _nest(space: Space, parts: Iterator[Any]) -> Any:
    if not space.children:
        return next(parts)
    children = [_nest(child, parts) for child in space.children]
    return dict(zip(map(str, space.keys), children, strict=True)) if space.kind == "dict" else children


def _part(leaf: Leaf, value: Any) -> Any:
    try:
        for key in leaf.path:
            if isinstance(value, str):
                raise TypeError
            value = value[str(key) if isinstance(value, dict) and key not in value else key]
    except (LookupError, TypeError):
        raise SpaceError(f"{leaf.name} is in the space but missing from the value") from None
    return value


def _read_leaf(leaf: Leaf, part: Any, lead: tuple[int, ...]) -> np.ndarray:
    if isinstance(part, str):
        try:
            part = np.frombuffer(base64.b64decode(part, validate=True), leaf.dtype).reshape((*lead, *leaf.shape))
        except ValueError:
            wanted = f"{leaf.dtype} values of shape {(*lead, *leaf.shape)}"
            raise SpaceError(f"{leaf.name} is the text {part!r:.40}, which is not base64 of {wanted}") from None
    array = leaf.cast(part, *lead)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise SpaceError(f"{leaf.name} holds NaN or infinity")
    return array
