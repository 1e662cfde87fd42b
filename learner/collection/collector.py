"""Gives orders to the collector's thread and waits for them, with a deadline and a word on what it waits for."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from rollmq.learner.collection.collector_thread import SLOW_WAIT_SECONDS, CollectorThread, ServedRun, Submission
from rollmq.learner.collection.control_link import LiveStatus
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.deadline import Deadline
from rollmq.learner.collection.order_tracker import FinishedOrder
from rollmq.schemas.errors import Error, Timeout, UsageError
from rollmq.schemas.pausable_clock import PausableClock

log = logging.getLogger("rollmq")

T = TypeVar("T")


class Collector(Protocol):
    """What a sampler needs. Tests have one that runs a whole fleet in memory."""

    coordinator: Coordinator
    status: LiveStatus

    def collect(self, submission: Submission, timeout: float | None) -> FinishedOrder:
        """Opens those orders that are new, and waits for the first. It may be called again, to go on waiting."""

    def wait(
        self, result: Callable[[], T | None], *, timeout: float | None = None, pause: Callable[[], None] | None = None
    ) -> T:
        """Waits until `result` returns something. `pause` passes a short time, for a caller that has I/O of its own."""


class ThreadCollector:
    def __init__(self, run: ServedRun, thread: CollectorThread, health: Callable[[], Error | None]) -> None:
        """`health` returns the error that has stopped the local processes, if one has."""
        self.coordinator, self.status = run.coordinator, run.status
        self._run, self._thread, self._health = run, thread, health

    def collect(self, submission: Submission, timeout: float | None) -> FinishedOrder:
        self._thread.submit(self._run, submission)
        number = submission.orders[0].number
        return self.wait(lambda: self._run.outcome.finished.get(number), number, timeout)

    def wait(
        self,
        result: Callable[[], T | None],
        order: int = -1,
        timeout: float | None = None,
        pause: Callable[[], None] | None = None,
    ) -> T:
        outcome, started = self._run.outcome, time.monotonic()
        clock, log_at = PausableClock(started), SLOW_WAIT_SECONDS
        deadline = Deadline(self.coordinator.settings, self.coordinator.progress, clock.now)
        while (found := result()) is None:
            self._raise_any_error(order)
            now, (what, stuck) = clock.advance(time.monotonic()), outcome.waiting
            if timeout is not None and time.monotonic() - started >= timeout:
                raise Timeout(f"No {'answer' if pause else 'batch'} after {timeout:g} s. Still waiting for {what}")
            deadline.check(now, what, stuck)
            if now >= log_at:
                log.warning("Waiting (%.0f s) for %s", now, what)
                log_at += min(now, 60)
            if pause:
                pause()
            else:
                with contextlib.suppress(queue.Empty):
                    outcome.wakeups.get(timeout=min(0.1, timeout or 0.1))
        return found

    def _raise_any_error(self, order: int) -> None:
        if self._thread.closing:
            raise UsageError("Another thread closed the sampler while this one waited for a batch.")
        if error := self._thread.fatal or self._health():
            raise error
        if (failure := self._run.outcome.failure) and failure[0] >= order:
            raise failure[1]
