"""The coordinator's own thread, which joins it to Redis and ZeroMQ, so that a long update starves nothing."""

import contextlib
import logging
import queue
import re
import shlex
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rollmq.brokers.connection import RedisDown, redact
from rollmq.brokers.control import LearnerEnd
from rollmq.brokers.credentials import Credentials
from rollmq.brokers.sockets import Receiver, objection
from rollmq.learner.coordinator import Coordinator
from rollmq.learner.ledger import Border, Finished
from rollmq.learner.waiting import Waiting, status, waiting
from rollmq.schemas import messages
from rollmq.schemas.clock import Watch
from rollmq.schemas.errors import Error, ProtocolError, Timeout, UsageError
from rollmq.schemas.messages import Broker, Busy, Death, NewTasks, Order, Plan, Report

log = logging.getLogger("rollmq")

T = TypeVar("T")
TELL_AFTER = 5.0
REPEAT_SECONDS = 10.0  # the same notice, apart from its numbers, is shown no more often


@dataclass(frozen=True)
class Venue:
    """Where a run meets."""

    url: str  # as the user gave it; a login is that with the secrets that belong to it
    run: str
    keys: Credentials | None = None


class Collector:
    def __init__(self, coordinator: Coordinator, login: str, venue: Venue, code: list[str], patience: float) -> None:
        """`code` is what a worker's command line must name, for hints."""
        self.coordinator, self._url, self._keys, self._patience = coordinator, venue.url, venue.keys, patience
        self._control = LearnerEnd(login, venue.run, coordinator.incarnation)
        where = f"--redis {shlex.quote(redact(venue.url))} --run {shlex.quote(venue.run)}"
        commands = {"worker": f"rollmq worker {shlex.join(code)} {where}", "broker": f"rollmq broker {where}"}
        self._hints = {role: text + f" --keys {role}.key" * bool(venue.keys) for role, text in commands.items()}
        self.status: dict[str, Any] = {}
        self.heartbeat: Callable[[], None] = lambda: None
        self.extra_status: dict[str, Any] = {}
        self.new_tasks: NewTasks | None = None
        self.health: Callable[[], Error | None] = lambda: None  # of the local processes
        self._submissions: queue.SimpleQueue = queue.SimpleQueue()
        self._doorbell: queue.SimpleQueue = queue.SimpleQueue()
        # The thread hands these over by plain assignment, which Ctrl-C cannot leave half done.
        self._finished: dict[int, Finished] = {}
        self._failure: tuple[int, Error] | None = None
        self._fatal: Error | None = None
        self._waiting = Waiting("the run to start")
        self._graphs: Mapping[str, bytes] = {}
        self._order = -1
        self._version = 0
        self._asked: tuple[int, float] | None = None  # the order that the caller waits for, and since when
        self._down = ""
        self._shown: dict[str, float] = {}
        self._watch = Watch(time.monotonic())
        self._closing = False
        self._control.claim()
        self._alarm, self._button = socket.socketpair()
        for end in (self._alarm, self._button):
            end.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="rollmq-collector", daemon=True)
        self._thread.start()

    # On the caller's thread.

    def collect(
        self, orders: Sequence[Order], graphs: Mapping[str, bytes], rewind_to: Border | None, timeout: float | None
    ) -> Finished:
        """Opens those orders that are new, and waits for the first. It may be called again, to go on waiting."""
        self._submissions.put((orders, graphs, rewind_to))
        self._wake()
        return self.wait(lambda: self._finished.get(orders[0].number), orders[0].number, timeout)

    def wait(self, result: Callable[[], T | None], order: int = -1, timeout: float | None = None) -> T:
        started = time.monotonic()
        watch, stuck_since, tell_at = Watch(started), 0.0, TELL_AFTER
        while (found := result()) is None:
            if self._closing:
                raise UsageError("Another thread closed the sampler while this one waited for a batch.")
            failure = self._failure
            if error := self._fatal or self.health() or (failure[1] if failure and failure[0] >= order else None):
                raise error
            now, (what, stuck) = watch.advance(time.monotonic()), self._waiting
            if timeout is not None and time.monotonic() - started >= timeout:
                raise Timeout(f"No batch after {timeout:g} s. Still waiting for {what}")
            stuck_since = stuck_since if stuck else now
            if now - stuck_since >= self._patience:
                raise Timeout(f"Gave up after {self._patience:g} s (--wait) of waiting for {what}")
            if now >= tell_at:
                log.warning("Waiting (%.0f s) for %s", now, what)
                tell_at += min(now, 60)
            with contextlib.suppress(queue.Empty):
                self._doorbell.get(timeout=min(0.1, timeout or 0.1))
        return found

    def close(self) -> None:
        self._closing = True
        self._wake()
        self._thread.join()
        self._alarm.close()
        self._button.close()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._button.send(b".")

    # On its own thread.

    def _run(self) -> None:
        receiver = Receiver(self._alarm.fileno(), self._keys)
        try:
            self._serve(receiver)
        except Error as error:
            self._fatal = error
        except Exception as error:
            self._fatal = Error(f"The collector failed: {error!r}")
            self._fatal.__cause__ = error
        finally:
            receiver.close()
            with contextlib.suppress(Error):
                self._control.close()

    def _serve(self, receiver: Receiver) -> None:
        coordinator, read_at, status_at, leave_by = self.coordinator, 0.0, 0.0, float("inf")
        # On closing, it stays until the workers have heard so.
        while time.monotonic() < leave_by and not (coordinator.closed and (self._down or not coordinator.members)):
            frames = receiver.receive(max(read_at - time.monotonic(), 0.0))
            now = self._watch.advance(time.monotonic(), running=not self._down)  # no lease expires while Redis is down
            # A tick looks at every worker, so in a large fleet it must not follow each parcel.
            for left in range(len(coordinator.members) // 16, -1, -1):
                if frames:
                    coordinator.accept(frames, now)
                frames = receiver.receive(0.0) if frames and left else None
            self._take_submissions()
            if self._closing and not coordinator.closed:
                coordinator.close()
                leave_by = time.monotonic() + 1.0
            outgoing = coordinator.tick(now)
            read = time.monotonic() >= read_at - 0.001
            if outgoing or read:
                summary = None
                if time.monotonic() >= status_at:
                    summary = self.status = self._status()
                    status_at = time.monotonic() + 0.25
                    self.heartbeat()
                self._exchange(outgoing, summary, read, now)
            if read:
                settled = coordinator.spaces and not coordinator.free and not coordinator.closed
                read_at = time.monotonic() + (0.05 if settled or self._down else 0.01)
                self._follow(receiver)
                self._waiting = waiting(coordinator, self._hints, now)
                if self._down:
                    self._waiting = Waiting(f"Redis at {redact(self._url)}: {self._down}", True)
            self._hand_over()

    def _take_submissions(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._alarm.recv(4096)
        while not self._submissions.empty():
            orders, self._graphs, rewind_to = self._submissions.get()
            for order in orders:
                self.coordinator.issue(order, rewind_to if order is orders[0] else None)
            self._order, self._version = orders[-1].number, orders[0].version
            self._asked = orders[0].number, time.monotonic()
            self._finished = {number: done for number, done in self._finished.items() if number >= orders[0].number}

    def _exchange(self, outgoing: list[Any], summary: Any, read: bool, now: float) -> None:
        try:
            reports = self._control.exchange(outgoing, self._graphs, summary, read=read)
        except RedisDown as error:
            if not self._down and not self._closing:
                log.warning("Lost Redis at %s: %s. Trying again", redact(self._url), error)
            self._down = str(error)
            for plan in outgoing:
                if isinstance(plan, Plan) and (member := self.coordinator.members.get(plan.worker)):
                    member.planned = float("-inf")  # its next report then brings it a new one
            return
        self._down, heard = "", []
        for data in reports:
            try:
                heard.append(messages.decode(data))
            except ProtocolError as error:
                self.coordinator.notices.append(f"Ignored a peer: {error}")
        for message in sorted(heard, key=lambda message: not isinstance(message, Report)):  # last words come last
            if isinstance(message, NewTasks):
                self.new_tasks = message
            elif isinstance(message, Broker) and (problem := objection(message.back, message.key, self._keys)):
                self.coordinator.notices.append(f"Ignored a peer: {problem}")
            elif isinstance(message, Report | Busy | Death | Broker):
                self.coordinator.receive(message, now)

    def _follow(self, receiver: Receiver) -> None:
        try:
            receiver.follow({broker.back: broker.key for broker in self.coordinator.brokers})
        except ProtocolError as error:
            self.coordinator.notices.append(f"Ignored a peer: {error}")

    def _hand_over(self) -> None:
        coordinator = self.coordinator
        if finished := coordinator.ledger.finished:
            self._finished = self._finished | {done.order.number: done for done in finished}
            finished.clear()
            self._doorbell.put(None)
        if self._asked and self._asked[0] in self._finished:
            coordinator.gauge.note_batch(self._asked[1], time.monotonic())
            self._asked = None
        self._failure = (self._order, coordinator.error) if coordinator.error else None
        while coordinator.notices:
            notice, now = coordinator.notices.pop(0), time.monotonic()
            self._shown = {text: at for text, at in self._shown.items() if now - at < REPEAT_SECONDS}
            if (gist := re.sub(r"\b\d+\b", "", notice)) not in self._shown and not self._closing:
                self._shown[gist] = now
                log.warning("%s", notice)

    def _status(self) -> dict[str, Any]:
        awaited = self.coordinator.ledger.awaited or self.coordinator.ledger.missing_steps or self._waiting.stuck
        waits = self._waiting.what if awaited else ""
        stuck = self._waiting.stuck or bool(self._asked and time.monotonic() - self._asked[1] > TELL_AFTER)
        ours = {"version": self._version, "waiting_for": waits, "stuck": bool(waits) and stuck}
        return status(self.coordinator) | ours | self.extra_status
