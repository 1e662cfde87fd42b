"""Shared memory in which a worker notes each call of an env, so that its supervisor can spot one that hangs.

It works where a heartbeat thread would not: while an env holds the GIL, and after it has crashed.
"""

import contextlib
import mmap
import time
from collections.abc import Iterator
from typing import NamedTuple

CALLS = ("build", "reset", "step", "call", "close")
BUILD, RESET, STEP, ACCESS, CLOSE = range(5)
SLOT, _CALL, _SERIAL, _TIMEOUT_MS, _EVALUATES, _LOADING_SINCE_MS = range(6)
BYTES = 48


class CurrentCall(NamedTuple):
    slot: int
    call: str
    serial: int


class Watchdog:
    def __init__(self, fd: int = -1) -> None:
        self.cells = memoryview(mmap.mmap(fd, BYTES)).cast("q")

    def enter(self, call: int, slot: int) -> None:
        """A loop over many slots may enter once and then write `cells[SLOT]` alone."""
        self.cells[_SERIAL] += 1
        self.cells[_CALL] = call
        self.cells[SLOT] = slot

    def leave(self) -> None:
        self.cells[SLOT] = -1

    def read(self) -> CurrentCall:
        return CurrentCall(self.cells[SLOT], CALLS[self.cells[_CALL]], self.cells[_SERIAL])

    @contextlib.contextmanager
    def loading_policy(self) -> Iterator[None]:
        self.cells[_LOADING_SINCE_MS] = int(time.monotonic() * 1000)
        try:
            yield
        finally:
            self.cells[_LOADING_SINCE_MS] = 0

    @property
    def loading_seconds(self) -> float:
        return (since := self.cells[_LOADING_SINCE_MS]) and time.monotonic() - since / 1000

    @property
    def timeout(self) -> float:
        return self.cells[_TIMEOUT_MS] / 1000

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self.cells[_TIMEOUT_MS] = int(min(seconds, 1e12) * 1000)

    @property
    def evaluates(self) -> bool:
        """Whether the learner wants a second process beside this worker, for the run's evaluation."""
        return bool(self.cells[_EVALUATES])

    @evaluates.setter
    def evaluates(self, wanted: bool) -> None:
        self.cells[_EVALUATES] = wanted
