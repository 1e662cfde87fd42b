"""Carries the dispatcher's messages in the caller's own thread, because a hand-off would cost more than a step."""

import logging
import time
from collections.abc import Callable
from typing import Protocol

from rollmq.learner.collection.collector import Collector
from rollmq.learner.stepping.dispatcher import Operation
from rollmq.learner.stepping.step_tracker import StepTracker
from rollmq.schemas.errors import Error
from rollmq.schemas.wire.messages import Broker
from rollmq.schemas.wire.step_messages import Answer

log = logging.getLogger("rollmq")

POLL_SECONDS = 0.02  # a reply ends it at once; it bounds only how late a new lease is seen


class Link(Protocol):
    def connect(self, brokers: dict[str, str]) -> None: ...

    def send(self, worker: str, data: bytes) -> None: ...

    def receive(self, wait: float) -> list[tuple[str, memoryview]]: ...


class Stepper:
    def __init__(self, collector: Collector, link: Link, clock: Callable[[], float] = time.monotonic) -> None:
        self.collector, self._link, self._clock = collector, link, clock
        self._membership, tracker = collector.coordinator.membership, collector.coordinator.order_tracker
        assert isinstance(tracker, StepTracker)
        self._dispatcher = tracker.dispatcher
        self._brokers: list[Broker] = []
        self._names: dict[str, str] = {}  # of the workers, by routing id
        self.closed = False

    @property
    def inexact_reasons(self) -> tuple[str, ...]:
        return (*self._membership.exactness.causes, *self._dispatcher.inexact_causes)

    def begin(self, operation: Operation) -> None:
        """An operation that was interrupted is finished first, so that no env misses a call that others have had."""
        self.finish()
        self._dispatcher.operation = operation
        self._send()

    def finish(self, timeout: float | None = None) -> dict[int, Answer]:
        """After a timeout or an interrupt, it may be called again."""
        if self.closed:
            raise Error("This vector env is closed. Make a new one.")
        try:
            return self.collector.wait(self._dispatcher.result, timeout=timeout, pause=self._exchange)
        finally:
            while self._dispatcher.notices:
                log.warning("%s", self._dispatcher.notices.pop(0))

    def _exchange(self) -> None:
        for routing_id, data in self._link.receive(POLL_SECONDS):
            if name := self._names.get(routing_id):
                self._dispatcher.receive(name, data)
        self._send()

    def _send(self) -> None:
        if (brokers := list(self._membership.brokers)) != self._brokers:
            self._link.connect({broker.back: broker.key for broker in brokers})
            self._brokers = brokers
        for name, data in self._dispatcher.outgoing(self._clock()):
            if worker := self._membership.workers.get(name):
                if worker.identity.routing_id not in self._names:
                    self._names = {one.identity.routing_id: key for key, one in self._membership.workers.copy().items()}
                self._link.send(worker.identity.routing_id, data)
