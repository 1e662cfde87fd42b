"""Measures the resident memory of a worker, seldom enough that the measuring costs it little."""

import contextlib
import math
from collections import deque

import psutil

from rollmq.schemas.wire.messages import Memory

READ_SECONDS = 0.04
SECONDS_PER_SUBPROCESS = 0.01
SCAN_SECONDS = 10.0  # finding the subprocesses takes a look at every process of the machine
QUICKEST_SCAN_SECONDS = 1.0


class MemoryGauge:
    def __init__(self, pid: int, with_subprocesses: bool) -> None:
        self._pid, self._with_subprocesses = pid, with_subprocesses
        self._processes: list[psutil.Process] = []
        self._readings: deque[int] = deque(maxlen=4)
        self._read_at = self._scanned_at = -math.inf
        self._scan_after = 0.0
        self._base_is_due = False
        self.last = Memory()

    def expect_change(self, new_base: bool) -> None:
        """Makes the next reading a fresh one. With `new_base`, growth is counted from it."""
        self._read_at = self._scanned_at = -math.inf
        self._base_is_due |= new_base

    def read(self, now: float) -> Memory:
        if now - self._read_at < READ_SECONDS + SECONDS_PER_SUBPROCESS * (len(self._processes) - 1):
            return self.last
        if now - self._scanned_at >= self._scan_after:
            self._scan(now)
        total, self._read_at = 0, now
        for process in self._processes:
            try:
                total += process.memory_info().rss
            except psutil.Error:
                self._scan_after = QUICKEST_SCAN_SECONDS  # another may have taken its place
        self._readings.append(total)
        base, self._base_is_due = total if self._base_is_due else self.last.base, False
        self.last = Memory(total, base, max(self._readings))
        return self.last

    def _scan(self, now: float) -> None:
        self._scanned_at, self._scan_after = now, SCAN_SECONDS
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(self._pid)
            self._processes = [own, *(own.children(recursive=True) if self._with_subprocesses else ())]


class WorkerMemory:
    """A worker's own gauge. What building its envs and loading its first policy took is not growth."""

    def __init__(self, pid: int) -> None:
        self._gauge = MemoryGauge(pid, with_subprocesses=True)
        self._most_envs = self._newest_token = 0
        self._has_policy = False

    def note_policy(self, now: float) -> None:
        if not self._has_policy:
            self._has_policy = True
            self._gauge.expect_change(new_base=True)
            self._gauge.read(now)

    def read(self, built: dict[int, float], building: bool, now: float) -> Memory:
        """`built` has the tokens of its envs, the newest last."""
        newest = next(reversed(built), 0)
        if newest not in (0, self._newest_token) and not (building and self._most_envs):
            self._gauge.expect_change(new_base=len(built) > self._most_envs)
            self._most_envs, self._newest_token = max(self._most_envs, len(built)), newest
        return self._gauge.read(now)
