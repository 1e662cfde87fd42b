"""A space's layout: its values as flat lists of arrays, one for each leaf."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.spaces.containers import CONTAINER_KINDS
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.dtypes import named_dtype
from rollmq.schemas.spaces.heads import Head
from rollmq.schemas.spaces.leaves import LEAF_KINDS, MAX_VALUE_BYTES, Leaf, TextLeaf
from rollmq.schemas.spaces.sequences import ITEMS, PADDED_KEYS, PRESENT, SequenceLayout, is_padded

MAX_DEPTH = 16
MAX_PEER_VALUE_BYTES = 2 * MAX_VALUE_BYTES  # an observation, and beside it an env's state

Arrays = list[np.ndarray]
Part = Leaf | SequenceLayout


@dataclass(frozen=True, eq=False)
class Layout:
    space: Space
    parts: tuple[Part, ...]

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(leaf for part in self.parts for leaf in _leaves_of(part))

    @cached_property
    def spans(self) -> list[tuple[Part, slice]]:
        """Each part, with the place of its leaves."""
        result, start = [], 0
        for part in self.parts:
            result.append((part, slice(start, start := start + len(_leaves_of(part)))))
        return result

    @cached_property
    def masks(self) -> dict[int, int]:
        """From the index of each leaf of a sequence's items to that of its mask."""
        return {index: span.start for _, span in self.spans for index in range(span.start + 1, span.stop)}

    @cached_property
    def varies(self) -> bool:
        return self.space.varies

    @cached_property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves)

    @cached_property
    def feature_width(self) -> int:
        return sum(leaf.feature_width for leaf in self.leaves)

    def empty(self, *batch_shape: int) -> Arrays:
        return [leaf.empty(*batch_shape) for leaf in self.leaves]

    def pick(self, value: Any) -> list[Any]:
        """What a nested value has for each of `leaves`. Its sequences must be padded."""
        return _pick(self.leaves, value)

    def flatten(self, value: Any, *batch_shape: int) -> Arrays:
        """A value as arrays of the space's dtypes, which may share its memory. It may be padded already."""
        pairs = zip(self.parts, _pick(self.parts, value), strict=True)
        arrays: Arrays = []
        for part, given in pairs:
            if isinstance(part, Leaf):
                arrays.append(part.cast(given, *batch_shape))
            else:
                arrays += part.flatten(given, *batch_shape)
        return arrays

    def batch_shape(self, value: Any) -> tuple[int, ...]:
        """The number of rows if this is a batch of values, and nothing if it is one value."""
        part = min(self.parts, key=lambda part: isinstance(part, SequenceLayout))
        (given,) = _pick([part], value)
        if isinstance(part, SequenceLayout):
            shape, axes = np.shape(given[PRESENT]) if is_padded(given) else (), 1
        else:
            shape = np.shape(given)
            axes = 0 if isinstance(part, TextLeaf) and np.asarray(given).dtype != np.uint8 else len(part.shape)
        return shape[:1] if len(shape) == axes + 1 else ()

    def nest(self, parts: Sequence[Any]) -> Any:
        """The inverse of `pick`."""
        return _nest(self.space, iter(parts))

    def readable(self, arrays: Arrays) -> Any:
        """The same, but with strings in place of the bytes of a text."""
        return self.nest([leaf.readable(array) for leaf, array in zip(self.leaves, arrays, strict=True)])

    def each_value(self, arrays: Arrays) -> list[Any]:
        """One observation for each row, as an env gives it."""
        columns = [
            part.each_value(arrays[span.start]) if isinstance(part, Leaf) else part.each_value(arrays[span])
            for part, span in self.spans
        ]
        return [_nest(self.space, iter(parts), padded=False) for parts in zip(*columns, strict=True)]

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


def _leaves_of(part: Part) -> tuple[Leaf, ...]:
    return (part,) if isinstance(part, Leaf) else part.leaves


def _pick(parts: Sequence[Part], value: Any) -> list[Any]:
    found = []
    for part in parts:
        given = value
        try:
            for key in part.path:
                given = given[key]
        except (LookupError, TypeError):
            raise SpaceError(f"{part.name} is in the space but missing from the value") from None
        found.append(given)
    return found


def _nest(space: Space, parts: Iterator[Any], padded: bool = True) -> Any:
    if not space.children:
        return next(parts)
    if space.kind == "sequence":
        return {PRESENT: next(parts), ITEMS: _nest(space.children[0], parts)} if padded else next(parts)
    return CONTAINER_KINDS[space.kind].nest(space.keys, [_nest(child, parts, padded) for child in space.children])


def layout(space: Space, name: str) -> Layout:
    try:
        return Layout(space, tuple(_parts(space, (), name, 0)))
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"malformed space for {name}: {error}") from None


@lru_cache(16)
def check_space(space: Space, name: str) -> None:
    """Refuses a description that no Gymnasium space would give, as a peer's or a damaged file's may be."""
    if (size := _value_bytes(space, name)) > MAX_PEER_VALUE_BYTES:
        raise ProtocolError(f"malformed space for {name}: one value would take {size:,} bytes")
    for leaf in layout(space, name).leaves:
        if problem := leaf.contradiction():
            raise ProtocolError(f"malformed space for {leaf.name}: {problem}")


def _value_bytes(space: Space, name: str, depth: int = 0) -> int:
    """Without making an array, which a sequence's layout does."""
    if not space.children:
        return layout(space, name).nbytes
    keys = tuple(range(len(space.children))) if space.kind == "tuple" else tuple(dict.fromkeys(space.keys))
    if depth >= MAX_DEPTH or space.keys != keys:
        raise ProtocolError(f"malformed space for {name}: it is nested too deeply, or its keys are not its parts'")
    size = sum(_value_bytes(child, name, depth + 1) for child in space.children)
    return space.limit * (size + 1) if space.kind == "sequence" else size


def _parts(space: Space, path: tuple[str | int, ...], name: str, depth: int, in_item: bool = False) -> Iterator[Part]:
    if space.kind == "sequence":
        (child,) = space.children
        if in_item or set(child.keys) == set(PADDED_KEYS) or not 0 < space.limit <= MAX_VALUE_BYTES:
            raise ValueError("a sequence is within another, looks padded, or has no usable limit")
        yield SequenceLayout(path, name, space, Layout(child, tuple(_parts(child, (), f"{name}[:]", depth + 1, True))))
        return
    if space.kind in CONTAINER_KINDS:
        if not space.children or depth >= MAX_DEPTH:
            raise ValueError("it is empty or nested too deeply")
        for key, child in zip(space.keys, space.children, strict=True):
            yield from _parts(child, (*path, key), f"{name}[{key!r}]", depth + 1, in_item)
        return
    dtype = named_dtype(space.dtype)
    if space.children or not 0 < math.prod(space.shape) <= MAX_VALUE_BYTES:
        raise ValueError(f"{space.dtype} values of shape {space.shape}")
    bounds = [np.frombuffer(raw, dtype) for raw in (space.low, space.high)]
    low, high = (np.broadcast_to(b.reshape(space.shape if b.size > 1 else ()), space.shape) for b in bounds)
    yield LEAF_KINDS[space.kind].of(space, path, name, dtype, space.shape, low, high)
