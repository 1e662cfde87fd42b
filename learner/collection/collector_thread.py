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

import msgspec

from rollmq.brokers.data.receiver import Receiver
from rollmq.learner.collection.control_link import ControlLink, Endpoint, LiveStatus
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet.evaluation_workers import provide_workers
from rollmq.learner.collection.fleet.status import Waiting, fleet_status, waiting
from rollmq.learner.collection.order_tracker import FinishedOrder
from rollmq.learner.collection.snapshot import Snapshot
from rollmq.learner.events.event import as_event
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.wire.data_messages import Frames
from rollmq.schemas.wire.orders import Order

log = logging.getLogger("rollmq")

SLOW_WAIT_SECONDS = 5.0  # a wait that takes longer is shown to the user
STATUS_SECONDS = 0.25
# A tick, a read and a status each look at every worker, so a large fleet gets them less often: by so many seconds for
# each worker, and no more than the limit.
TICK_PACE, READ_PACE, STATUS_PACE = (20e-6, 0.1), (200e-6, 0.25), (1e-3, 5.0)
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
    waiting: Waiting = field(default_factory=lambda: Waiting("the run to start"))
    wakeups: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)


class ServedRun:
    """A coordinator with all that the thread keeps for it. A run's evaluation has one of its own."""

    def __init__(
        self, coordinator: Coordinator, endpoint: Endpoint, commands: Mapping[str, str], purpose: str = ""
    ) -> None:
        """`commands` would start a "worker" and a "broker". `purpose` says in words what its envs are for."""
        self.coordinator, self.endpoint, self._commands, self._purpose = coordinator, endpoint, commands, purpose
        self.outcome, self.status = Outcome(), LiveStatus()
        self.link = ControlLink(coordinator, endpoint, self.status)
        self.submissions: queue.SimpleQueue[Submission] = queue.SimpleQueue()
        self._last = Submission([Order(-1)], {}, None)
        self._waited_since: float | None = None  # until the order that the caller waits for is finished
        self._status_at = 0.0

    @property
    def settled(self) -> bool:
        """Whether no news from the fleet is urgent."""
        coordinator = self.coordinator
        return bool(coordinator.membership.spaces and not coordinator.leases.free and not coordinator.closed)

    @property
    def ended(self) -> bool:
        """On closing, the thread stays until the workers have heard so."""
        return self.coordinator.closed and bool(self.link.outage or not self.coordinator.membership.workers)

    def interval(self, pace: tuple[float, float], least: float = 0.0) -> float:
        for_each, limit = pace
        return max(min(for_each * len(self.coordinator.membership.workers), limit), least)

    def take_submissions(self) -> None:
        while not self.submissions.empty():
            self._last = self.submissions.get()
            first, *later = self._last.orders
            self.coordinator.issue(first, self._last.rewind_to)
            for order in later:
                self.coordinator.issue(order)
            self._waited_since = time.monotonic()
            finished = self.outcome.finished
            self.outcome.finished = {number: one for number, one in finished.items() if number >= first.number}

    def exchange(self, read: bool, now: float) -> None:
        if not ((outgoing := self.coordinator.tick(now)) or read):
            return
        status = None
        if time.monotonic() >= self._status_at:
            status = self.status.fleet = self._status()
            self._status_at = time.monotonic() + self.interval(STATUS_PACE, STATUS_SECONDS)
        self.link.exchange(outgoing, self._last.graphs, status, read, now)
        if read:
            obstacle = self.link.obstacle
            what, stuck = Waiting(obstacle, True) if obstacle else waiting(self.coordinator, self._commands, now)
            self.outcome.waiting = Waiting(f"{self._purpose}, which waits for {what}" if self._purpose else what, stuck)

    def hand_over(self) -> None:
        coordinator, outcome, orders = self.coordinator, self.outcome, self._last.orders
        if finished := coordinator.order_tracker.finished:
            outcome.finished = outcome.finished | {one.order.number: one for one in finished}
            finished.clear()
            outcome.wakeups.put(None)
        if self._waited_since is not None and orders[0].number in outcome.finished:
            coordinator.profiler.note_batch(self._waited_since, time.monotonic())
            self._waited_since = None
        outcome.failure = (orders[-1].number, coordinator.failures.error) if coordinator.failures.error else None

    def _status(self) -> dict[str, Any]:
        order_tracker, (what, stuck) = self.coordinator.order_tracker, self.outcome.waiting
        waits = bool(order_tracker.awaited or order_tracker.missing_steps or stuck)
        slow = self._waited_since is not None and time.monotonic() - self._waited_since > SLOW_WAIT_SECONDS
        own = {
            "version": self._last.orders[0].version,
            "waiting_for": what if waits else "",
            "stuck": waits and (stuck or slow),
        }
        return self.status.pace() | fleet_status(self.coordinator) | own | self.status.training


class CollectorThread:
    def __init__(self, run: ServedRun, evaluation: ServedRun | None, heartbeat: Callable[[], None]) -> None:
        """The two share the run's brokers, each of which passes its messages on to one socket."""
        self._run, self._evaluation, self._heartbeat = run, evaluation, heartbeat
        self._all = [run, evaluation] if evaluation else [run]
        self.closing = False
        self.fatal: Error | None = None
        self._shown_at: dict[str, float] = {}
        self._wake_reader, self._wake_writer = socket.socketpair()
        for end in (self._wake_reader, self._wake_writer):
            end.setblocking(False)
        self._thread = threading.Thread(target=self._main, name="rollmq-collector", daemon=True)
        self._thread.start()

    # From the caller's thread.

    def submit(self, run: ServedRun, submission: Submission) -> None:
        run.submissions.put(submission)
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

    def _main(self) -> None:
        with contextlib.ExitStack() as stack:
            for run in self._all:
                stack.callback(run.link.close)
            receiver = Receiver(self._wake_reader.fileno(), self._run.endpoint.keys)
            stack.callback(receiver.close)
            try:
                self._serve(receiver)
            except Error as error:
                self.fatal = error
            except Exception as error:
                self.fatal = Error(f"The collector failed: {error!r}")
                self.fatal.__cause__ = error

    def _serve(self, receiver: Receiver) -> None:
        clock, read_at, leave_by = PausableClock(time.monotonic()), 0.0, math.inf
        heartbeat_at, link = 0.0, self._run.link
        while time.monotonic() < leave_by and not all(run.ended for run in self._all):
            frames = receiver.receive(max(read_at - time.monotonic(), 0.0))
            now = clock.advance(time.monotonic(), running=not link.outage)  # no lease expires while Redis is down
            if frames:
                self._accept(frames, receiver, now)
            with contextlib.suppress(BlockingIOError):
                self._wake_reader.recv(4096)
            read = time.monotonic() >= read_at - 0.001
            for run in self._all:
                run.take_submissions()
                if self.closing and not run.coordinator.closed:
                    run.coordinator.close()
                    leave_by = time.monotonic() + 1.0
                run.exchange(read, now)
            if read:
                settled = all(run.settled for run in self._all)
                read_at = time.monotonic() + self._run.interval(READ_PACE, 0.05 if settled or link.outage else 0.01)
                if not self._run.coordinator.spec.stepped:  # whose caller takes the replies itself
                    self._connect_to_brokers(receiver)
                if self._evaluation:
                    provide_workers(self._run.coordinator, self._evaluation.coordinator, now)
            if time.monotonic() >= heartbeat_at:
                heartbeat_at = time.monotonic() + STATUS_SECONDS
                self._heartbeat()
            for run in self._all:
                self._show_notices(run)  # first, as a caller that has its last batch closes at once
                run.hand_over()

    def _accept(self, frames: Frames | None, receiver: Receiver, now: float) -> None:
        """Takes messages until the next tick is due, or an order is finished."""
        tick_at = time.monotonic() + self._run.interval(TICK_PACE)
        while frames:
            for run in self._all:  # each takes only what its own workers have sent
                run.coordinator.accept(frames, now)
            if (left := tick_at - time.monotonic()) <= 0 or self._run.coordinator.order_tracker.finished:
                return
            if not (frames := receiver.receive(0.0)) and left > 0.001:
                time.sleep(left)  # several in a row cost less than waking for each

    def _connect_to_brokers(self, receiver: Receiver) -> None:
        coordinator = self._run.coordinator
        try:
            receiver.connect({broker.back: broker.key for broker in coordinator.membership.brokers})
        except ProtocolError as error:
            coordinator.notices.append(f"Ignored a peer: {error}")

    def _show_notices(self, run: ServedRun) -> None:
        while run.coordinator.notices:
            event, now = as_event(run.coordinator.notices.pop(0)), time.monotonic()
            if self.closing:
                continue
            self._shown_at = {text: at for text, at in self._shown_at.items() if now - at < REPEAT_SECONDS}
            without_numbers = re.sub(r"\b\d+\b", "", event.text)
            if run is self._evaluation:
                key = event.key and f"evaluation {event.key}"
                event = msgspec.structs.replace(event, text=f"In evaluation: {event.text}", key=key)
            if is_shown := event.warning and without_numbers not in self._shown_at:
                self._shown_at[without_numbers] = now
                log.warning("%s", event.text)
            if is_shown or event.kind != "notice":  # a plain notice may repeat at every tick
                self._run.status.events.append(event)
