"""The coordinator's own thread, which joins it to ZeroMQ and Redis, so that a long update starves no worker."""

import contextlib
import logging
import math
import queue
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollmq.brokers.data.receiver import Receiver
from rollmq.brokers.security.credentials import Credentials
from rollmq.learner.collection.control_link import ControlLink, Endpoint, LiveStatus
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet.status import Waiting, fleet_status, waiting
from rollmq.learner.collection.order_tracker import FinishedOrder
from rollmq.learner.collection.snapshot import Snapshot
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.wire.data_messages import Frames
from rollmq.schemas.wire.orders import Order

log = logging.getLogger("rollmq")

SLOW_WAIT_SECONDS = 5.0  # a wait that takes longer is shown to the user
REPEAT_SECONDS = 10.0  # the same notice, apart from its numbers, is shown no more often


class Submission(NamedTuple):
    orders: Sequence[Order]  # the caller waits for the first
    graphs: Mapping[str, bytes]
    rewind_to: Snapshot | None


@dataclass
class Outcome:
    """What the thread hands to the caller. It uses plain assignment, which Ctrl-C cannot leave half done."""

    finished: dict[int, FinishedOrder] = field(default_factory=dict)  # by number
    failure: tuple[int, Error] | None = None  # with the number of the last order that it applies to
    fatal: Error | None = None
    waiting: Waiting = field(default_factory=lambda: Waiting("the run to start"))
    wakeups: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)


class CollectorThread:
    def __init__(
        self,
        coordinator: Coordinator,
        endpoint: Endpoint,
        worker_arguments: Sequence[str],
        heartbeat: Callable[[], None],
    ) -> None:
        self._coordinator, self._heartbeat = coordinator, heartbeat
        self._commands = {"worker": endpoint.command("worker", *worker_arguments), "broker": endpoint.command("broker")}
        self.outcome, self.status, self.closing = Outcome(), LiveStatus(), False
        self._link = ControlLink(coordinator, endpoint, self.status)
        self._submissions: queue.SimpleQueue[Submission] = queue.SimpleQueue()
        self._last = Submission([Order(-1)], {}, None)
        self._waited_since: float | None = None  # until the order that the caller waits for is finished
        self._shown_at: dict[str, float] = {}
        self._wake_reader, self._wake_writer = socket.socketpair()
        for end in (self._wake_reader, self._wake_writer):
            end.setblocking(False)
        self._thread = threading.Thread(target=self._run, args=[endpoint.keys], name="rollmq-collector", daemon=True)
        self._thread.start()

    # From the caller's thread.

    def submit(self, submission: Submission) -> None:
        self._submissions.put(submission)
        self._wake()

    def close(self) -> None:
        self.closing = True
        self._wake()
        self._thread.join()
        self._wake_reader.close()
        self._wake_writer.close()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake_writer.send(b".")

    # On its own thread.

    def _run(self, keys: Credentials | None) -> None:
        with contextlib.closing(self._link), contextlib.closing(Receiver(self._wake_reader.fileno(), keys)) as receiver:
            try:
                self._serve(receiver)
            except Error as error:
                self.outcome.fatal = error
            except Exception as error:
                self.outcome.fatal = Error(f"The collector failed: {error!r}")
                self.outcome.fatal.__cause__ = error

    def _serve(self, receiver: Receiver) -> None:
        coordinator, membership, link = self._coordinator, self._coordinator.membership, self._link
        clock, read_at, status_at, leave_by = PausableClock(time.monotonic()), 0.0, 0.0, math.inf
        # On closing, it stays until the workers have heard so.
        while time.monotonic() < leave_by and not (coordinator.closed and (link.outage or not membership.workers)):
            frames = receiver.receive(max(read_at - time.monotonic(), 0.0))
            now = clock.advance(time.monotonic(), running=not link.outage)  # no lease expires while Redis is down
            if frames:
                self._accept(frames, receiver, now)
            self._take_submissions()
            if self.closing and not coordinator.closed:
                coordinator.close()
                leave_by = time.monotonic() + 1.0

            outgoing, read = coordinator.tick(now), time.monotonic() >= read_at - 0.001
            if outgoing or read:
                status = None
                if time.monotonic() >= status_at:
                    status = self.status.fleet = self._status()
                    status_at = time.monotonic() + 0.25
                    self._heartbeat()
                link.exchange(outgoing, self._last.graphs, status, read, now)
            if read:
                settled = membership.spaces and not coordinator.leases.free and not coordinator.closed
                read_at = time.monotonic() + (0.05 if settled or link.outage else 0.01)
                self._connect_to_brokers(receiver)
                outage = Waiting(link.outage, True) if link.outage else None
                self.outcome.waiting = outage or waiting(coordinator, self._commands, now)
            self._show_notices()  # first, as a caller that has its last batch closes at once
            self._hand_over()

    def _accept(self, frames: Frames, receiver: Receiver, now: float) -> None:
        """A tick looks at every worker, so in a large fleet several messages are taken before the next."""
        self._coordinator.accept(frames, now)
        for _ in range(len(self._coordinator.membership.workers) // 16):
            if not (more := receiver.receive(0.0)):
                return
            self._coordinator.accept(more, now)

    def _take_submissions(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake_reader.recv(4096)
        while not self._submissions.empty():
            self._last = self._submissions.get()
            first, *later = self._last.orders
            self._coordinator.issue(first, self._last.rewind_to)
            for order in later:
                self._coordinator.issue(order)
            self._waited_since = time.monotonic()
            finished = self.outcome.finished
            self.outcome.finished = {number: one for number, one in finished.items() if number >= first.number}

    def _connect_to_brokers(self, receiver: Receiver) -> None:
        try:
            receiver.connect({broker.back: broker.key for broker in self._coordinator.membership.brokers})
        except ProtocolError as error:
            self._coordinator.notices.append(f"Ignored a peer: {error}")

    def _hand_over(self) -> None:
        coordinator, outcome, orders = self._coordinator, self.outcome, self._last.orders
        if finished := coordinator.order_tracker.finished:
            outcome.finished = outcome.finished | {one.order.number: one for one in finished}
            finished.clear()
            outcome.wakeups.put(None)
        if self._waited_since is not None and orders[0].number in outcome.finished:
            coordinator.profiler.note_batch(self._waited_since, time.monotonic())
            self._waited_since = None
        outcome.failure = (orders[-1].number, coordinator.failures.error) if coordinator.failures.error else None

    def _show_notices(self) -> None:
        while self._coordinator.notices:
            notice, now = self._coordinator.notices.pop(0), time.monotonic()
            self._shown_at = {text: at for text, at in self._shown_at.items() if now - at < REPEAT_SECONDS}
            without_numbers = re.sub(r"\b\d+\b", "", notice)
            if without_numbers not in self._shown_at and not self.closing:
                self._shown_at[without_numbers] = now
                log.warning("%s", notice)

    def _status(self) -> dict[str, Any]:
        order_tracker, (what, stuck) = self._coordinator.order_tracker, self.outcome.waiting
        waits = bool(order_tracker.awaited or order_tracker.missing_steps or stuck)
        slow = self._waited_since is not None and time.monotonic() - self._waited_since > SLOW_WAIT_SECONDS
        own = {
            "version": self._last.orders[0].version,
            "waiting_for": what if waits else "",
            "stuck": waits and (stuck or slow),
        }
        return fleet_status(self._coordinator) | own | self.status.training
