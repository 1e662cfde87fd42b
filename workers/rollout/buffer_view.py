"""Finds the timesteps of some instances in a rollout buffer, in the orders that fragments and replay need."""

from collections.abc import Sequence

import numpy as np

from rollmq.workers.rollout.buffer import RolloutBuffer


class BufferView:
    """`slots` has each instance's first slot, in rising order, and `steps` the step that each stands at.

    Indices come grouped by instance. Within an instance they are in the order of time, unless a name says otherwise.
    """

    def __init__(self, buffer: RolloutBuffer, slots: Sequence[int], steps: Sequence[int]) -> None:
        self.buffer, self._count = buffer, len(slots)
        self._meta = meta = {name: column[: buffer.size] for name, column in buffer.meta.items()}
        if self._count == 1:
            self._included = meta["owner"] == slots[0]
        else:
            self._instance_of = np.searchsorted(slots, meta["owner"]).clip(max=self._count - 1)
            self._included = np.array(slots).take(self._instance_of) == meta["owner"]
        included = np.flatnonzero(self._included)
        self._by_time = _sorted_by(included, self._instance_of) if self._count > 1 else included
        self._needs_action = meta["end"] == 0
        self._acted = self._needs_action & (meta["step"] < self._per_timestep(steps))

        # Only agents share a slot.
        grouped = _sorted_by(included, meta["trajectory"]) if buffer.layouts.multi_agent else included
        self.by_trajectory = _sorted_by(grouped, meta["slot"])
        t, trajectory, slot = buffer.fields(self.by_trajectory, "t", "trajectory", "slot")
        needs_action = self._needs_action.take(self.by_trajectory)
        # Marks those of `by_trajectory` that are followed by their outcome, so that the two make a row.
        self.has_outcome = needs_action.copy()
        self.has_outcome[:-1] &= (trajectory[1:] == trajectory[:-1]) & (t[1:] == t[:-1] + 1)
        self.has_outcome[:-1] &= slot[1:] == slot[:-1]  # the id may have been the next slot's a moment ago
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
        return self._indices(self._unfinished)

    @property
    def open_rows(self) -> np.ndarray:
        """The timesteps whose action was taken and has no outcome yet, as with an agent that waits for its turn."""
        return self._indices(self._unfinished & self._acted)

    def acted_since(self, steps: Sequence[int]) -> np.ndarray:
        """The timesteps whose action was taken at or after each instance's entry of `steps`."""
        return self._indices(self._acted & (self._meta["step"] >= self._per_timestep(steps)))

    def unchecksummed(self, seeded_at: Sequence[int]) -> np.ndarray:
        """The timesteps that are in no checksum yet, and came with or after the last seeded reset."""
        meta, seeded = self._meta, self._per_timestep(seeded_at)
        since_seeding = (meta["step"] > seeded) | ((meta["step"] == seeded) & (meta["t"] == 0))
        return self._indices(since_seeding & ~meta["checksummed"])

    def counts(self, indices: np.ndarray) -> list[int]:
        """How many of these timesteps each instance has."""
        if self._count == 1:
            return [len(indices)]
        return np.bincount(self._instance_of.take(indices), minlength=self._count).tolist()

    def _indices(self, marked: np.ndarray) -> np.ndarray:
        if self._count == 1:
            return np.flatnonzero(marked & self._included)
        return self._by_time[marked.take(self._by_time)]

    def _per_timestep(self, per_instance: Sequence[int]) -> np.ndarray | int:
        return per_instance[0] if self._count == 1 else np.array(per_instance).take(self._instance_of)


def _sorted_by(indices: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Stably. NumPy sorts 16-bit numbers by counting, which is several times quicker."""
    own = keys.take(indices)
    if len(own) and own.max() - (lowest := own.min()) < 1 << 16:
        own -= lowest
        own = own.astype(np.uint16)
    return indices.take(np.argsort(own, kind="stable"))


def split_bytes(values: np.ndarray, counts: list[int]) -> list[memoryview]:
    """The bytes of each instance's rows of `values`."""
    data, row_bytes = values.reshape(-1).view(np.uint8).data, values[:1].nbytes
    result, start = [], 0
    for count in counts:
        stop = start + count * row_bytes
        result.append(data[start:stop])
        start = stop
    return result
