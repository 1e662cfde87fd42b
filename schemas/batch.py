"""The batch that a learner receives."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from rollmq.schemas.arrow_columns import nested_to_arrow, to_arrow
from rollmq.schemas.errors import UsageError, suggest
from rollmq.schemas.rows import MASKS, PolicyLayouts, Rows
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.wire.episode_values import EPISODE_VALUES

MAX_CHUNK_BYTES = 1 << 30
_FIRST = (
    *("slot", "episode", "t", "obs", "action", "reward", "next_obs"),
    *("terminated", "truncated", "logp", "version", "task"),
)


class _UnknownColumn(UsageError, KeyError):
    __str__ = Exception.__str__


class Batch:
    """Rows ordered by slot, agent and time. `batch[name]` is a NumPy array, or a dict or tuple of them."""

    def __init__(self, rows: Rows, layouts: PolicyLayouts, stale_too: Rows | None = None) -> None:
        # A worker sends masks once it has seen one in `info`, which depends on its past. A batch must not.
        if layouts.mask_leaf is None and all(name in rows.columns and rows.columns[name].all() for name in MASKS):
            rows = replace(rows, columns={name: column for name, column in rows.columns.items() if name not in MASKS})
        for key in layouts.info_keys:  # nor must the shape of a key that none of its rows has
            if rows.columns[key].ndim > 1 and np.isnan(rows.columns[key]).all():
                rows = replace(rows, columns=rows.columns | {key: np.full(len(rows), np.nan)})
        self._rows = rows
        self._layouts = layouts
        self._stale_too = stale_too

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<rollmq.Batch of {len(self)} rows>"

    def __contains__(self, name: str) -> bool:
        return name in self.keys()

    def keys(self) -> tuple[str, ...]:
        return (*_FIRST, *sorted(self._rows.columns.keys() - {*_FIRST, EPISODE_VALUES}))

    def __getitem__(self, name: str) -> Any:
        layout, arrays = self._column(name)
        return layout.readable(arrays) if layout else arrays[0]

    @cached_property
    def table(self) -> pa.Table:
        return table_of(self, self.keys())

    def to_torch(self, device: Any = "cpu") -> dict[str, Any]:
        """Every column as tensors, but for the names in `agent`. On the CPU they share the batch's memory.

        A text becomes its UTF-8 bytes, with zeros after them.
        """
        import torch

        result = {}
        for name in self.keys():
            layout, arrays = self._column(name)
            tensors = [array if name == "agent" else torch.from_numpy(array).to(device) for array in arrays]
            result[name] = layout.nest(tensors) if layout else tensors[0]
        return result

    def _column(self, name: str) -> tuple[Layout | None, Arrays]:
        if name == "obs":
            return self._layouts.obs, self._rows.obs
        if name == "next_obs":
            return self._layouts.obs, self._next_obs
        if name == "action":
            return self._layouts.action, self._rows.action
        if name in MASKS and name not in self._rows.columns and (width := self._layouts.action.mask_width):
            return None, [np.ones((len(self), width), np.bool_)]
        if name not in self._rows.columns:
            raise _UnknownColumn(f"A batch has no column {name!r}. {suggest(str(name), self.keys())}")
        return None, [self._rows.columns[name]]

    @cached_property
    def _next_obs(self) -> Arrays:
        return self._rows.next_obs_of(np.arange(len(self)))


# `Batch` is public, so what only rollmq needs of it is not among its attributes.


def rows_of(batch: Batch) -> Rows:
    return batch._rows


def layouts_of(batch: Batch) -> PolicyLayouts:
    return batch._layouts


def with_stale_rows(batch: Batch) -> Batch:
    """A stream's batch together with the rows that were too old for it."""
    return Batch(batch._stale_too, batch._layouts) if batch._stale_too else batch


def table_of(batch: Batch, names: Sequence[str]) -> pa.Table:
    columns = []
    for layout, arrays in map(batch._column, names):
        columns.append(_chunks(layout, arrays) if layout else to_arrow(arrays[0]))
    return pa.Table.from_arrays(columns, list(names))


def _chunks(layout: Layout, arrays: Arrays) -> pa.ChunkedArray:
    """Arrow counts the bytes of texts, and the items of sequences, in 32 bits."""
    count = max(len(arrays[0]), 1)
    step = max(MAX_CHUNK_BYTES // layout.nbytes, 1) if layout.varies else count
    parts = [[array[start : start + step] for array in arrays] for start in range(0, count, step)]
    return pa.chunked_array([nested_to_arrow(layout.space, iter(part)) for part in parts])
