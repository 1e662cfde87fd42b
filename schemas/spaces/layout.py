"""A space's layout: its values as flat lists of arrays, one for each leaf."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.spaces.containers import CONTAINER_KINDS
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.heads import Head
from rollmq.schemas.spaces.leaves import LEAF_KINDS, MAX_VALUE_BYTES, Leaf

MAX_DEPTH = 16

Arrays = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Layout:
    space: Space
    leaves: tuple[Leaf, ...]

    @cached_property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves)

    @cached_property
    def feature_width(self) -> int:
        return sum(leaf.feature_width for leaf in self.leaves)

    def empty(self, *batch_shape: int) -> Arrays:
        return [leaf.empty(*batch_shape) for leaf in self.leaves]

    def pick(self, value: Any) -> list[Any]:
        """The parts of a nested value, in the order of `leaves`."""
        parts = []
        for leaf in self.leaves:
            part = value
            try:
                for key in leaf.path:
                    part = part[key]
            except (LookupError, TypeError):
                raise SpaceError(f"{leaf.name} is in the space but missing from the value") from None
            parts.append(part)
        return parts

    def flatten(self, value: Any, *batch_shape: int) -> Arrays:
        """A value as arrays of the space's dtypes, which may share its memory."""
        return [leaf.cast(part, *batch_shape) for leaf, part in zip(self.leaves, self.pick(value), strict=True)]

    def nest(self, parts: Sequence[Any]) -> Any:
        """The inverse of `pick`."""
        return _nest(self.space, iter(parts))

    # For the layout of an action space.

    @cached_property
    def heads(self) -> list[Head]:
        result, start = [], 0
        for leaf in self.leaves:
            result.append(leaf.HEAD(leaf, start))
            start += result[-1].width
        return result

    @cached_property
    def params_width(self) -> int:
        """How many parameters a policy returns for each row."""
        return self.heads[-1].columns.stop

    @cached_property
    def mask_width(self) -> int:
        """A mask has an entry for each logit, so it is 0 unless all actions are categorical."""
        return self.params_width if all(leaf.categorical for leaf in self.leaves) else 0

    def for_env(self, actions: Arrays) -> Arrays:
        """Copies of sampled actions, within the space's bounds and of its dtypes."""
        return [leaf.for_env(values) for leaf, values in zip(self.leaves, actions, strict=True)]

    def each_for_env(self, actions: Arrays) -> list[Any]:
        """The same as one value of the action space for each row."""
        if not self.space.children:
            return self.leaves[0].each_for_env(actions[0])
        columns = [leaf.each_for_env(values) for leaf, values in zip(self.leaves, actions, strict=True)]
        return [self.nest(parts) for parts in zip(*columns, strict=True)]

    def as_sampled(self) -> "Layout":
        """The layout of actions as rows keep them."""
        return Layout(self.space, tuple(leaf.as_sampled() for leaf in self.leaves))


def _nest(space: Space, parts: Iterator[Any]) -> Any:
    if not space.children:
        return next(parts)
    return CONTAINER_KINDS[space.kind].nest(space.keys, [_nest(child, parts) for child in space.children])


def layout(space: Space, name: str) -> Layout:
    """Checks a space that may have come from a peer."""
    try:
        return Layout(space, tuple(_leaves(space, (), name)))
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"malformed space for {name}: {error}") from None


def _leaves(space: Space, path: tuple[str | int, ...], name: str) -> Iterator[Leaf]:
    if space.kind in CONTAINER_KINDS:
        if not space.children or len(path) >= MAX_DEPTH:
            raise ValueError("it is empty or nested too deeply")
        for key, child in zip(space.keys, space.children, strict=True):
            yield from _leaves(child, (*path, key), f"{name}[{key!r}]")
        return
    dtype = np.dtype(space.dtype)
    if space.children or dtype.kind not in "biuf" or not 0 < math.prod(space.shape) <= MAX_VALUE_BYTES:
        raise ValueError(f"{space.dtype} values of shape {space.shape}")
    bounds = [np.frombuffer(raw, dtype) for raw in (space.low, space.high)]
    low, high = (np.broadcast_to(b.reshape(space.shape if b.size > 1 else ()), space.shape) for b in bounds)
    yield LEAF_KINDS[space.kind](path, name, dtype, space.shape, low, high)
