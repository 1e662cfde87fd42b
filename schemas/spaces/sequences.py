"""A Sequence within an observation. In memory its items are padded to a limit, and a mask marks those that exist."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces as gym

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.leaves import Leaf, MultiBinaryLeaf

if TYPE_CHECKING:
    from rollmq.schemas.spaces.layout import Arrays, Layout

PRESENT, ITEMS = PADDED_KEYS = "mask", "items"


class BoundedSequence(gym.Sequence):
    """Gymnasium's Sequence, with the limit that a run gave it."""

    def __init__(self, space: gym.Space, max_items: int, stack: bool = False) -> None:
        super().__init__(space, stack=stack)
        self.max_items = max_items

    def __repr__(self) -> str:
        return f"Sequence({self.feature_space}, stack={self.stack}, max_items={self.max_items})"


def is_padded(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == set(PADDED_KEYS)


@dataclass(frozen=True, eq=False)
class SequenceLayout:
    path: tuple[str | int, ...]
    name: str
    space: Space
    item: "Layout"

    varies = True

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        """The mask, and then each leaf of an item with a new first axis."""
        limit = self.space.limit
        low, high = np.zeros(limit, np.bool_), np.ones(limit, np.bool_)
        result: list[Leaf] = [
            MultiBinaryLeaf((*self.path, PRESENT), self.name, low.dtype, (limit,), low, high, in_sequence=True)
        ]
        for leaf in self.item.leaves:
            path, shape = (*self.path, ITEMS, *leaf.path), (limit, *leaf.shape)
            low, high = np.broadcast_to(leaf.low, shape), np.broadcast_to(leaf.high, shape)
            result.append(dataclasses.replace(leaf, path=path, shape=shape, low=low, high=high, in_sequence=True))
        return tuple(result)

    @cached_property
    def _padding(self) -> "Arrays":
        """Zeros, or the nearest values within the space, so that padding passes whatever an item must pass."""
        return [np.clip(leaf.empty(), leaf.low, leaf.high) for leaf in self.item.leaves]

    def padded(self, counts: np.ndarray, items: "Arrays") -> "Arrays":
        """From the number of items in each row, and the items of all rows in turn."""
        self._check_count(counts.max(initial=0))
        result = [present := np.arange(self.space.limit) < counts[..., None]]
        for padding, values in zip(self._padding, items, strict=True):
            result.append(np.full(present.shape + padding.shape, padding))
            result[-1][present] = values
        return result

    def flatten(self, value: Any, *batch_shape: int, read: "Callable[[Any], Arrays] | None" = None) -> "Arrays":
        """From an env's value, a list of them, or a padded one. `read` reads one item of a list from JSON."""
        if is_padded(value):
            return self._padded_again(value, batch_shape)
        if not batch_shape:
            items = self._items(value, read)
            return self.padded(np.array(len(items[0])), items)
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != batch_shape[0]:
            raise SpaceError(f"{self.name} must have a sequence for each of {batch_shape[0]} rows, not {value!r:.80}")
        rows = [self._items(row, read) for row in value]
        joined = [np.concatenate(parts) for parts in zip(self.item.empty(0), *rows, strict=True)]
        return self.padded(np.array([len(row[0]) for row in rows], np.intp), joined)

    def _padded_again(self, value: Any, batch_shape: tuple[int, ...]) -> "Arrays":
        """It may have another limit, gaps, or anything at all in its padding."""
        present = np.asarray(value[PRESENT])
        if present.dtype != np.bool_ or not present.ndim or present.shape[:-1] != batch_shape:
            raise SpaceError(f"the mask of {self.name} must have a boolean for each item of each row")
        return self.padded(present.sum(-1), [leaf[present] for leaf in self.item.flatten(value[ITEMS], *present.shape)])

    def _items(self, value: Any, read: "Callable[[Any], Arrays] | None") -> "Arrays":
        """The leaves of one sequence's items, each with a row for each item."""
        item = self.item
        if read and isinstance(value, list):
            self._check_count(len(value))  # before the work of reading them
            return [np.array(parts) for parts in zip(*map(read, value), strict=True)] or item.empty(0)
        if item.space.children and (self.space.stack or isinstance(value, Mapping)):
            columns: Any = item.pick(value)
        elif item.space.children and self._count(value):
            columns = zip(*map(item.pick, value), strict=True)
        else:
            columns = [value] * len(item.leaves)
        columns = list(columns)
        if len(counts := set(map(self._count, columns))) > 1:
            raise SpaceError(f"the parts of {self.name} have {min(counts)} and {max(counts)} items. Make them agree")
        if not (count := counts.pop()):
            return item.empty(0)
        return [leaf.cast(column, count) for leaf, column in zip(item.leaves, columns, strict=True)]

    def _check_count(self, count: int) -> None:
        if count > self.space.limit:
            raise SpaceError(f"{self.name} has {count} items, and the limit is {self.space.limit}. Raise --max-items")

    def _count(self, values: Any) -> int:
        if not (isinstance(values, tuple | list) or getattr(values, "ndim", 0) > 0):
            raise SpaceError(f"{self.name} must be a tuple, a list or an array of items, but it is {values!r:.80}")
        return len(values)

    def each_value(self, arrays: "Arrays") -> list[Any]:
        """For each row, the sequence as an env gives it."""
        present, *leaves = arrays
        rows = ([leaf[index][row] for leaf in leaves] for index, row in enumerate(present))
        if self.space.stack:
            return [self.item.readable(items) for items in rows]
        return [tuple(self.item.each_value(items)) for items in rows]
