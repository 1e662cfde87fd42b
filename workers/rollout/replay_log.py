"""The format of the replay log, from which a fresh env is brought to where a lost one stood.

Each fragment carries a segment: its resets, its actions, checksums of what the env returned, and a carry. The carry has
what repeating the actions cannot rebuild, which is the logp and version of open rows, and recurrent states.
"""

import struct
import zlib
from collections import deque
from collections.abc import Sequence

import numpy as np

from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.spaces.leaves import Leaf
from rollmq.schemas.wire.orders import MAX_TRACE_BYTES, LogSegment, joined
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.rollout.buffer import RolloutBuffer
from rollmq.workers.rollout.buffer_view import BufferView, split_bytes

MAX_OWN_LOGS_BYTES = 128 << 20  # over all instances of a run
_OPEN_ROWS = struct.Struct("<q")  # a carry begins with their count, so that a flush can count them without a replay


def encode_actions(view: BufferView, since: Sequence[int]) -> list[list[bytes]]:
    """For each leaf of the action, each instance's actions from its step `since` on."""
    indices = view.acted_since(since)
    counts = view.counts(indices)
    leaves = zip(view.buffer.layouts.action.leaves, view.buffer.action, strict=True)
    logged = (column.take(indices, 0).astype(_logged_dtype(leaf), copy=False) for leaf, column in leaves)
    return [list(map(bytes, split_bytes(values, counts))) for values in logged]


def _logged_dtype(leaf: Leaf) -> np.dtype:
    """Most actions are small integers, and logs are kept for thousands of steps."""
    small = not leaf.continuous and leaf.low.min() >= 0 and leaf.high.max() < 256
    return np.dtype(np.uint8) if small else leaf.dtype


def update_checksums(views: Sequence[BufferView], seeded_at: Sequence[int], checksums: Sequence[list[int]]) -> None:
    """Each instance has a checksum for each column, so that it makes no difference where its fragments end."""
    column_number = 0
    for view in views:
        buffer, indices = view.buffer, view.unchecksummed(seeded_at)
        counts = view.counts(indices)
        buffer.meta["checksummed"][indices] = True
        for values in (*(leaf.take(indices, 0) for leaf in buffer.obs), *buffer.fields(indices, "reward")):
            for own, data in zip(checksums, split_bytes(values, counts), strict=True):
                own[column_number] = zlib.crc32(data, own[column_number])
            column_number += 1


def checksum_names(buffers: Sequence[RolloutBuffer]) -> list[str]:
    return [name for one in buffers for name in (*(leaf.name for leaf in one.layouts.obs.leaves), "the rewards")]


def encode_carries(view: BufferView, instances: int) -> list[bytes]:
    buffer, open_rows = view.buffer, view.open_rows
    if not buffer.state.shape[1] and not len(open_rows):
        return [b""] * instances
    open_counts = view.counts(open_rows[buffer.meta["version"][open_rows] >= 0])  # an opponent's are not rows
    indices = view.unfinished
    logp, version, trajectories = buffer.fields(indices, "logp", "version", "trajectory")
    columns = [logp, version, buffer.state[indices], buffer.next_states[trajectories]]
    parts = split_bytes(np.column_stack(columns), view.counts(indices))
    return [_OPEN_ROWS.pack(count) + part for count, part in zip(open_counts, parts, strict=True)]


def restore_carry(view: BufferView, carry: bytes) -> None:
    """Gives the timesteps that a replay has rebuilt what only the earlier worker knew."""
    buffer, indices = view.buffer, view.unfinished
    trajectories = buffer.meta["trajectory"][indices]
    buffer.state[indices] = buffer.next_states[trajectories] = 0  # unless the network is as wide as it was then
    if carry and len(indices):
        values = np.frombuffer(carry, np.float64, offset=_OPEN_ROWS.size).reshape(len(indices), -1)
        buffer.meta["logp"][indices], buffer.meta["version"][indices] = values[:, 0], values[:, 1]
        if values.shape[1] == 2 + 2 * buffer.state.shape[1]:
            buffer.state[indices], buffer.next_states[trajectories] = np.hsplit(values[:, 2:], 2)


def count_open_rows(segment: LogSegment) -> int:
    return sum(_OPEN_ROWS.unpack_from(carry)[0] for carry in segment.carry if carry)


def pending_actions(buffers: Sequence[RolloutBuffer], pending: Sequence[Sequence[int]]) -> tuple[bytes, ...]:
    """The actions of one instance's next step, as a segment has them."""
    return tuple(
        column.take(np.asarray(indices, np.intp), 0).astype(_logged_dtype(leaf), copy=False).tobytes()
        for buffer, indices in zip(buffers, pending, strict=True)
        for leaf, column in zip(buffer.layouts.action.leaves, buffer.action, strict=True)
    )


class OwnLog:
    """An instance's segments since its seeded reset, for a crash file. The learner's may lag, or be switched off."""

    def __init__(self, segments: Sequence[LogSegment], spec: RunSpec) -> None:
        self._limit = min(MAX_TRACE_BYTES, MAX_OWN_LOGS_BYTES // max(len(spec.instances), 1))
        self._segments: list[LogSegment] = []  # none once they have passed the limit
        self._size = 0
        for segment in segments:
            self.add(segment)

    def add(self, segment: LogSegment) -> None:
        if segment.is_seeded:
            self._segments, self._size = [], 0
        elif not self._segments:
            return
        self._size += 200 + 200 * len(segment.resets) + sum(map(len, segment.actions))
        if self._size > self._limit:
            self._segments = []
        else:
            self._segments.append(LogSegment(segment.resets, segment.actions, ()))

    def up_to(self, last: LogSegment) -> LogSegment | None:
        """All calls from the seeded reset, if they are still known."""
        if last.is_seeded:
            return last
        return joined([*self._segments, last]) if self._segments else None


class ReplayLog:
    """Reads a lease's log from its start."""

    def __init__(self, segments: Sequence[LogSegment], layouts: Sequence[PolicyLayouts]) -> None:
        self.last_segment = segments[-1]
        self.resets = deque(reset for segment in segments for reset in segment.resets)
        columns = iter(zip(*(segment.actions for segment in segments), strict=True))
        # A journal that ends in its first reset has no columns.
        self._actions = [[_decode_actions(leaf, next(columns, ())) for leaf in one.action.leaves] for one in layouts]
        self._used = [0] * len(layouts)

    def take(self, counts: list[int]) -> list[Arrays] | None:
        """The next actions of each policy, or None if there are too few."""
        spans = [slice(used, used + count) for used, count in zip(self._used, counts, strict=True)]
        self._used = [span.stop for span in spans]
        if any(span.stop > len(leaves[0]) for span, leaves in zip(spans, self._actions, strict=True)):
            return None
        return [[leaf[span] for leaf in leaves] for span, leaves in zip(spans, self._actions, strict=True)]


def _decode_actions(leaf: Leaf, parts: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(parts), _logged_dtype(leaf)).reshape(-1, *leaf.shape).astype(leaf.dtype)
