"""Where a worker notes what envs show it, one policy's entries to a table.

An entry is an observation with the reward that came with it. Unless it ends a trajectory it asks for an action,
which is written beside it. A row is an entry and the next one in its lane, so rows need no bookkeeping until a cut.
"""

import contextlib
import struct
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.heads import mask_width
from rollmq.schemas.rows import MASK, Layouts
from rollmq.schemas.spaces import Arrays
from rollmq.workers.actions import Actions

TERMINATED, TRUNCATED, VOID = 1, 2, 4

# What stays the same along a trajectory is packed once. `owner` is the instance's first slot.
TRAJECTORY = struct.Struct("<7qQ")
_ENTRY = struct.Struct(f"<{TRAJECTORY.size}sqqfhxx")
_STEADY = [(name, "<i8") for name in ("owner", "lane", "slot", "agent", "episode", "task", "rival")]
_OWN = [("step", "<i8"), ("t", "<i8"), ("reward", "<f4"), ("end", "<i2"), ("summed", "<i2")]
META = np.dtype([*_STEADY, ("key", "<u8"), *_OWN, ("logp", "<f8"), ("version", "<i8")])
_STRIDE = META.itemsize


def flat_mask(mask: Any, width: int, *lead: int) -> np.ndarray:
    if isinstance(mask, tuple | list) and not lead:  # Gymnasium's form for MultiDiscrete
        mask = np.concatenate([np.ravel(part) for part in mask])
    if np.shape(mask) != (*lead, width):
        raise SpaceError(f"{MASK} has shape {np.shape(mask)}, but the action space needs {(*lead, width)}")
    return np.asarray(mask, np.bool_)


def info_numbers(key: str, value: Any, *lead: int) -> np.ndarray:
    with contextlib.suppress(ValueError):  # a ragged list
        if (array := np.asarray(value)).shape == lead and array.dtype.kind in "biuf":
            return array
    each = " for each sub-env" if lead else ""
    raise SpaceError(f"info[{key!r}] is {value!r:.80}, and only a single number{each} can be a column")


class Table:
    def __init__(self, layouts: Layouts) -> None:
        self.layouts = layouts
        self.actions = Actions(layouts)
        self.size = 0
        self.meta = np.zeros(0, META)
        self.obs = layouts.obs.empty(0)
        self.action = layouts.action.empty(0)
        self.params = np.zeros((0, self.actions.width), np.float32)
        self.unstamped = np.zeros(0, np.bool_)  # it has an action, but no log-probability or version yet
        self.info = np.zeros((0, len(layouts.info_keys)))
        self.mask_width, self._mask_leaf = mask_width(layouts.action), layouts.mask_leaf
        # Where masks come from `info`, it is widened when the first is seen.
        self.mask = np.zeros((0, 0 if self._mask_leaf is None else self.mask_width), np.bool_)
        self.state = np.zeros((0, 0), np.float32)  # widened by the first recurrent policy
        self.memory = np.zeros((0, 0), np.float32)  # each lane's state after its last action
        self.agents: dict[str, int] = {}
        self._free: list[int] = []
        first = layouts.obs.leaves[0]
        self.plain: tuple[Any, Any] = (first.dtype, first.shape) if not first.path else (None, None)
        self.reserve(64)

    @property
    def entry_bytes(self) -> int:
        return sum(array[0].nbytes for array in self._columns())

    def open_lanes(self, count: int) -> list[int]:
        if (missing := count - len(self._free)) > 0:
            old = len(self.memory)
            self.memory = np.pad(self.memory, ((0, max(missing, old)), (0, 0)))
            self._free[:0] = reversed(range(old, len(self.memory)))
        return [self._free.pop() for _ in range(count)]

    def close_lanes(self, lanes: list[int]) -> None:
        self._free += lanes

    def add(self, trajectory: bytes, step: int, t: int, obs: Any, reward: float, end: int, info: Any) -> int:
        index = self.size
        if index == self._capacity:
            self.reserve(1)
        dtype, shape = self.plain
        if type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape:
            self.obs[0][index] = obs
        else:
            for column, value in zip(self.obs, self.layouts.obs.flatten(obs), strict=True):
                column[index] = value
            if self._mask_leaf is not None:
                self.set_mask(index, self.obs[self._mask_leaf][index])
        _ENTRY.pack_into(self._raw, index * _STRIDE, trajectory, step, t, reward, end)
        if info:
            self._add_info(index, info)
        self.size = index + 1
        return index

    def extend(self, fields: dict[str, Any], obs: Any, info: dict[str, Any]) -> np.ndarray:
        """Many entries at once, from values that have a leading axis."""
        count = len(fields["lane"])
        self.reserve(count)
        span = slice(self.size, self.size + count)
        for column, value in zip(self.obs, self.layouts.obs.flatten(obs, count), strict=True):
            column[span] = value
        if self._mask_leaf is not None:
            self.set_mask(span, self.obs[self._mask_leaf][span], count)
        meta = self.meta[span]
        for name, field in (*fields.items(), ("summed", 0)):
            meta[name] = field
        self._add_info(span, info, count)
        self.size += count
        return np.arange(span.start, span.stop)

    def _add_info(self, where: int | slice, info: dict[str, Any], *lead: int) -> None:
        if self.mask_width and info.get(MASK) is not None:
            self.set_mask(where, info[MASK], *lead)
        for column, key in enumerate(self.layouts.info_keys):
            if (value := info.get(key)) is not None:
                self.info[where, column] = info_numbers(key, value, *lead)

    def set_mask(self, where: int | slice, mask: Any, *lead: int) -> None:
        if not self.mask.shape[1]:
            self.mask = np.ones((self._capacity, self.mask_width), np.bool_)
        self.mask[where] = flat_mask(mask, self.mask_width, *lead)

    def note_actions(self, picks: np.ndarray, actions: Arrays) -> None:
        for column, values in zip(self.action, actions, strict=True):
            column[picks] = values

    def widen_state(self, width: int) -> None:
        """Another width is another network, whose memory starts blank."""
        if width != self.state.shape[1]:
            self.state = np.zeros((self._capacity, width), np.float32)
            self.memory = np.zeros((len(self.memory), width), np.float32)

    def unusable(self, start: int) -> list[tuple[int, str]]:
        """The entries from `start` on that no policy could act on, each with the reason."""
        found = []
        if self.mask.shape[1]:
            stuck = self.actions.blocked(self.mask[start : self.size]) & (self.meta["end"][start : self.size] == 0)
            found += [(start + i, "an action mask that allows no action") for i in np.flatnonzero(stuck).tolist()]
        for leaf, column in zip(self.layouts.obs.leaves, self.obs, strict=True):
            if leaf.dtype.kind == "f" and not (finite := np.isfinite(column[start : self.size])).all():
                bad = np.flatnonzero(~finite.reshape(len(finite), -1).all(1)).tolist()
                found += [(start + i, f"NaN or infinity in {leaf.name}") for i in bad]
        return found

    def keep(self, kept: np.ndarray) -> np.ndarray:
        """Forgets the other entries, and returns where each of the old ones now is."""
        picks = np.flatnonzero(kept)
        for column in self._columns():
            column[: len(picks)] = column[picks]
        self._blank(len(picks), self.size)
        self.size = len(picks)
        return np.cumsum(kept) - 1

    def _columns(self) -> Arrays:
        return [self.meta, self.params, self.unstamped, self.info, self.mask, self.state, *self.obs, *self.action]

    def _blank(self, start: int, stop: int) -> None:
        self.info[start:stop] = np.nan
        self.mask[start:stop] = True
        self.unstamped[start:stop] = False

    def reserve(self, count: int) -> None:
        if self.size + count <= len(self.meta):
            return
        self._capacity = max(self.size + count, 2 * len(self.meta))
        grown: list[Any] = [np.zeros((self._capacity, *column.shape[1:]), column.dtype) for column in self._columns()]
        for new, old in zip(grown, self._columns(), strict=True):
            new[: self.size] = old[: self.size]
        self.meta, self.params, self.unstamped, self.info, self.mask, self.state, *leaves = grown
        self.obs, self.action = leaves[: len(self.obs)], leaves[len(self.obs) :]
        self._raw = self.meta.view(np.uint8).data
        self.words = self.meta.view(np.uint64).reshape(self._capacity, -1)  # quicker to copy than records
        self._blank(self.size, self._capacity)
