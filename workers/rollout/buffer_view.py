"""Finds the timesteps of some instances in a rollout buffer, in the orders that fragments and replay need."""

from collections.abc import Sequence

import numpy as np

from rollmq.workers.rollout.buffer import RolloutBuffer


class BufferView:
    """`slots` has each instance's first slot, in rising order, and `steps` the step that each stands at.

    Indices come grouped by instance. Within an instance they are in the order of time, unless a name says otherwise.
    """

    def __init__(self, buffer: RolloutBuffer, slots: Sequence[int], steps: Sequence[int]) -> None:
        self.buffer, self._slots = buffer, np.array(slots)
        self.meta = meta = buffer.meta
        owners = meta["owner"][: buffer.size]
        self._instance_of = np.searchsorted(self._slots, owners).clip(max=len(slots) - 1)
        self._included = self._slots[self._instance_of] == owners
        included = np.flatnonzero(self._included)

        self._by_time = _sorted_by(included, self._instance_of) if len(slots) > 1 else included
        self._steps = meta["step"][self._by_time]
        self._current_steps = self._per_timestep(steps)

        self.by_trajectory = _sorted_by(_sorted_by(included, meta["trajectory"]), meta["slot"])
        t, trajectory = meta["t"][self.by_trajectory], meta["trajectory"][self.by_trajectory]
        needs_action = meta["end"][self.by_trajectory] == 0
        # Marks those of `by_trajectory` that are followed by their outcome, so that the two make a row.
        self.has_outcome = needs_action.copy()
        self.has_outcome[:-1] &= (trajectory[1:] == trajectory[:-1]) & (t[1:] == t[:-1] + 1)
        self.has_outcome[-1:] = False
        self._unfinished = np.zeros(buffer.size, np.bool_)
        self._unfinished[self.by_trajectory[needs_action & ~self.has_outcome]] = True

    @property
    def still_needed(self) -> np.ndarray:
        """Marks what the buffer must keep once these instances' rows are made."""
        return ~self._included | self._unfinished

    @property
    def unfinished(self) -> np.ndarray:
        """The timesteps that still wait for their action, or for its outcome."""
        return self._by_time[self._unfinished[self._by_time]]

    @property
    def open_rows(self) -> np.ndarray:
        """The timesteps whose action was taken and has no outcome yet, as with an agent that waits for its turn."""
        return self._by_time[self._unfinished[self._by_time] & (self._steps < self._current_steps)]

    def acted_since(self, steps: Sequence[int]) -> np.ndarray:
        """The timesteps whose action was taken at or after each instance's entry of `steps`."""
        needs_action = self.meta["end"][self._by_time] == 0
        in_range = (self._steps >= self._per_timestep(steps)) & (self._steps < self._current_steps)
        return self._by_time[needs_action & in_range]

    def unchecksummed(self, seeded_at: Sequence[int]) -> np.ndarray:
        """The timesteps that are in no checksum yet, and came with or after the last seeded reset."""
        meta, indices = self.meta, self._by_time
        since_seeding = self._steps + (meta["t"][indices] == 0) > self._per_timestep(seeded_at)
        return indices[since_seeding & ~meta["checksummed"][indices]]

    def counts(self, indices: np.ndarray) -> list[int]:
        """How many of these timesteps each instance has."""
        if len(self._slots) == 1:
            return [len(indices)]
        return np.bincount(self._instance_of[indices], minlength=len(self._slots)).tolist()

    def _per_timestep(self, per_instance: Sequence[int]) -> np.ndarray | int:
        if len(per_instance) == 1:
            return per_instance[0]
        return np.array(per_instance)[self._instance_of[self._by_time]]


def _sorted_by(indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Stably. NumPy sorts 16-bit numbers by counting, which is several times quicker."""
    own = keys[indices]
    if len(own) and own.max() - (lowest := own.min()) < 1 << 16:
        own = (own - lowest).astype(np.uint16)
    return indices[np.argsort(own, kind="stable")]


def split_bytes(values: np.ndarray, counts: list[int]) -> list[bytes]:
    """The bytes of each instance's rows of `values`."""
    data, row_bytes = values.tobytes(), values[:1].nbytes
    result, start = [], 0
    for count in counts:
        stop = start + count * row_bytes
        result.append(data[start:stop])
        start = stop
    return result
