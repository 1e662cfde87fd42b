"""A lease's log, read back for replay."""

import struct
from collections import deque

import numpy as np

from rollmq.schemas.messages import Lease, Page
from rollmq.schemas.spaces import Arrays, Leaf
from rollmq.workers.table import Table

OPEN_ROWS = struct.Struct("<q")  # a carry begins with their count, so that a flush can count them without a replay


def count_open(page: Page) -> int:
    return sum(OPEN_ROWS.unpack_from(carry)[0] for carry in page.carry if carry)


def log_dtype(leaf: Leaf) -> np.dtype:
    """Most actions are small integers, and logs are kept for thousands of steps."""
    small = leaf.kind != "box" and leaf.low.min() >= 0 and leaf.high.max() < 256
    return np.dtype(np.uint8) if small else leaf.dtype


class Script:
    def __init__(self, lease: Lease, tables: list[Table]) -> None:
        self.last = lease.log[-1]
        self.resets = deque(reset for page in lease.log for reset in page.resets)
        columns = iter(zip(*(page.actions for page in lease.log), strict=True))
        self._actions = [
            [
                np.frombuffer(b"".join(next(columns)), log_dtype(leaf)).reshape(-1, *leaf.shape).astype(leaf.dtype)
                for leaf in table.layouts.action.leaves
            ]
            for table in tables
        ]
        self._used = [0] * len(tables)

    def take(self, counts: list[int]) -> list[Arrays] | None:
        """The next actions of each policy; None if there are too few."""
        spans = [slice(used, used + count) for used, count in zip(self._used, counts, strict=True)]
        self._used = [span.stop for span in spans]
        if any(span.stop > len(arrays[0]) for span, arrays in zip(spans, self._actions, strict=True)):
            return None
        return [[array[span] for array in arrays] for span, arrays in zip(spans, self._actions, strict=True)]
