"""A replay buffer: a preallocated ring of observations, each stored once and in its own dtype."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rollmq.learner import returns
from rollmq.learner.memory import memory_bytes
from rollmq.schemas.batch import Batch, rows_of
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import MASK, NEXT_MASK, PolicyLayouts
from rollmq.schemas.spaces.layout import Arrays

Columns = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Transitions:
    """Each spans up to n steps. Its target is `reward + discount * value(next_obs)`."""

    obs: Arrays
    action: Arrays
    reward: np.ndarray
    discount: np.ndarray
    next_obs: Arrays
    next_mask: np.ndarray  # it has no columns where actions cannot be masked


class ReplayBuffer:
    """An entry is a row, or the observation that a trajectory's last row led to. `span` leads from a row to its end."""

    def __init__(self, layouts: PolicyLayouts, capacity: int, copies: int = 1) -> None:
        self._obs = [f"obs_{index}" for index in range(len(layouts.obs.leaves))]
        self._action = [f"action_{index}" for index in range(len(layouts.action.leaves))]
        leaves = zip(self._obs + self._action, layouts.obs.leaves + layouts.action.leaves, strict=True)
        kinds = {name: (leaf.shape, leaf.dtype) for name, leaf in leaves}
        kinds |= {"reward": ((), np.dtype("f4")), "discount": ((), np.dtype("f4")), "span": ((), np.dtype("i4"))}
        kinds["mask"] = (layouts.action.mask_width,), np.dtype(np.bool_)
        self.entry_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds.values())
        if (wanted := copies * capacity * self.entry_bytes) > (memory := memory_bytes()):
            raise UsageError(
                f"A buffer of {capacity:,} steps needs {wanted / 1e9:,.1f} GB, and this machine has "
                f"{memory / 1e9:,.1f} GB of memory. Lower it, as in --set buffer={capacity * memory // wanted // 2}."
            )
        self.capacity = capacity
        self._columns = {name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in kinds.items()}
        self.entries = self.rows = 0  # ever added
        self._undo: tuple[int, int, Columns] | None = None

    def add(self, batch: Batch, gamma: float, n_step: int) -> None:
        rows = rows_of(batch)
        last = rows.last_of_trajectory
        reward, discount, span = returns.n_step(rows.columns["reward"], rows.columns["terminated"], last, gamma, n_step)
        given = dict(zip(self._obs + self._action, rows.obs + rows.action, strict=True))
        given |= {"reward": reward, "discount": discount, "span": span}
        ends = dict(zip(self._obs, rows.next_obs, strict=True))
        if self._columns["mask"].shape[1]:
            given["mask"], ends["mask"] = batch[MASK], batch[NEXT_MASK][rows.next_at]
        count = len(rows) + len(rows.next_at)
        fresh = {name: np.zeros((count, *column.shape[1:]), column.dtype) for name, column in self._columns.items()}
        places = np.arange(len(rows)) + np.cumsum(last) - last
        for where, columns in ((places, given), (places[rows.next_at] + 1, ends)):
            for name, values in columns.items():
                fresh[name][where] = values
        start = self.entries + max(count - self.capacity, 0)
        self._undo = self.entries, start, self.read(start, self.entries + count)
        self.write(start, {name: values[-self.capacity :] for name, values in fresh.items()})
        self.entries, self.rows = self.entries + count, self.rows + len(rows)

    def roll_back(self, entries: int, rows: int) -> None:
        """Takes back an `add` that began at these counts, even a half-done one."""
        if self._undo and self._undo[0] == entries:
            self.write(*self._undo[1:])
        self.entries, self.rows, self._undo = entries, rows, None

    def sample(self, count: int, rng: np.random.Generator) -> Transitions:
        columns, filled = self._columns, min(self.entries, self.capacity)
        indices = rng.integers(filled, size=count)
        while len(ends := np.flatnonzero(columns["span"][indices] == 0)):
            indices[ends] = rng.integers(filled, size=len(ends))
        later = (indices + columns["span"][indices]) % self.capacity
        return Transitions(
            [columns[name][indices] for name in self._obs],
            [columns[name][indices] for name in self._action],
            columns["reward"][indices],
            columns["discount"][indices],
            [columns[name][later] for name in self._obs],
            columns["mask"][later],
        )

    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        places = np.arange(start, stop) % self.capacity
        return {name: column[places] for name, column in self._columns.items()}

    def write(self, start: int, columns: Columns) -> None:
        places = np.arange(start, start + len(columns["span"])) % self.capacity
        for name, column in self._columns.items():
            column[places] = columns[name]
