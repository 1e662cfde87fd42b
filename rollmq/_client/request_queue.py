"""Brings a client's events to the learner once each, across threads, timeouts and restarts."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from rollmq._client.connection import GatewayConnection
from rollmq.schemas.errors import Error
from rollmq.schemas.wire.client_protocol import (
    MAX_EVENTS,
    End,
    Event,
    Events,
    GetPolicy,
    Hello,
    KeptEvent,
    Replay,
    Result,
    Results,
    Start,
)

log = logging.getLogger("rollmq")

T = TypeVar("T")
ENVELOPE_BYTES = 100  # of a request, or of a replayed event
DRAIN_POLL_SECONDS = 0.02

_RESULTS = msgspec.json.Decoder(Results)
_CHANGE_EPISODES = Start, End


class Posted(msgspec.Struct, eq=False, gc=False):
    event: Event
    data: msgspec.Raw
    awaited: bool
    result: Result | None = None


class RequestQueue:
    """Whichever thread holds the lock sends all that is queued, so calls that overlap share a request."""

    def __init__(self, connection: GatewayConnection, hello: Hello, timeout: float) -> None:
        self._connection, self._hello, self._timeout = connection, hello, timeout
        self._sending = threading.Lock()  # whoever holds it has a deadline
        self._queue: deque[Posted] = deque()
        self._unanswered: tuple[Events, list[Posted]] | None = None
        self._requests = self._events = 0  # how many have been sent
        self._kept: dict[int, KeptEvent] = {}  # by number, oldest first
        self.on_result: Callable[[Event, Result], None] = lambda *_: None
        self.version = self.flush_epoch = -1
        self._unacknowledged = 0
        self.session = ""
        self.welcome: dict[str, Any] = {}
        self.sent_at = time.monotonic()
        self._retrying(lambda _: None, self.sent_at + timeout)

    @property
    def queued(self) -> int:
        return len(self._queue)

    def post(self, new: Iterable[Event], awaited: bool = True) -> list[Posted]:
        posted = [Posted(event, msgspec.Raw(msgspec.json.encode(event)), awaited) for event in new]
        self._queue.extend(posted)
        return posted

    def wait(self, posted: Sequence[Posted] = (), seconds: float | None = None) -> None:
        """Until these have their results. Without any, it sends all that is queued, and hears of the version."""
        deadline = time.monotonic() + (seconds or self._timeout)
        with self._sending:
            if not posted:
                posted = self._queue.copy()
                self._retrying(self._send, deadline)
            for one in posted:
                while one.result is None:
                    self._retrying(self._send, deadline)

    def drain(self, seconds: float) -> None:
        """Until the learner has all finished steps, since nobody could send them again after this."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(Error):
            while (self._unanswered_events or self._unacknowledged) and (left := deadline - time.monotonic()) > 0:
                self.wait(seconds=left)
                time.sleep(DRAIN_POLL_SECONDS * bool(self._unacknowledged))
        if self._unanswered_events or self._unacknowledged:
            log.warning(
                "The client has closed with %d unanswered events, and %d steps that the learner has not acknowledged. "
                "They may be lost. If the run has not ended, give `close` a longer timeout",
                self._unanswered_events,
                self._unacknowledged,
            )

    @property
    def _unanswered_events(self) -> int:
        return len(self._queue) + (len(self._unanswered[1]) if self._unanswered else 0)

    def policy(self) -> dict[str, Any]:
        with self._sending:
            request = self._connection.request
            return self._retrying(lambda deadline: request(GetPolicy(), deadline), time.monotonic() + self._timeout)

    def _retrying(self, action: Callable[[float], T], deadline: float) -> T:
        while True:
            try:
                if not self._connection.is_open:
                    self._connect(deadline)
                return action(deadline)
            except OSError as error:
                self._connection.lost(error, deadline)

    def _connect(self, deadline: float) -> None:
        hello = msgspec.structs.replace(self._hello, session=self.session, sent=self._events)
        try:
            welcome = self._connection.connect(hello, deadline)
            if any(welcome[key] != self.welcome.get(key, welcome[key]) for key in ("spaces", "agent_policies")):
                raise Error(f"The run at {self._connection.address} now has other spaces. Make a new Client.")
            if welcome["session"] != self.session:
                for events in self._replays(welcome["max_bytes"]):
                    # Each has the whole timeout, or a long replay would begin again for ever.
                    self._connection.request(Replay(events), max(deadline, time.monotonic() + self._timeout))
                self.version = -1
            self.welcome, self.session = welcome, welcome["session"]
        except BaseException:
            self._connection.close()
            raise

    def _replays(self, max_bytes: int) -> Iterator[list[KeptEvent]]:
        events: list[KeptEvent] = []
        room = max_bytes
        for kept in self._kept.values():
            size = len(kept.event) + len(kept.keep) + ENVELOPE_BYTES
            if events and (size > room or len(events) == MAX_EVENTS):
                yield events
                events, room = [], max_bytes
            events.append(kept)
            room -= size
        if events:
            yield events

    def _send(self, deadline: float) -> None:
        request, sent = self._unanswered or self._next_request()
        reply: Results = self._connection.request(request, deadline, _RESULTS)
        self.version, self.flush_epoch, self.sent_at = reply.version, reply.era, time.monotonic()
        kept, self._unacknowledged = self._kept, reply.unacknowledged
        for number, (one, result) in enumerate(zip(sent, reply.results, strict=True), request.first or 0):
            if result.keep is not None:
                kept[number] = KeptEvent(number, result.keep, one.data)
            if result.error or type(one.event) in _CHANGE_EPISODES:
                self.on_result(one.event, result)
            one.result = result
            if result.error and not one.awaited and not result.error.startswith("unknown episode"):
                log.warning("The gateway refused a step of episode %r: %s", one.event.episode, result.error)
        for start, stop in reply.forget:
            for number in range(start, min(stop, self._events)):
                kept.pop(number, None)
        self._unanswered = None

    def _next_request(self) -> tuple[Events, list[Posted]]:
        queue, room = self._queue, self.welcome["max_bytes"] - ENVELOPE_BYTES
        sent: list[Posted] = []
        while queue and len(sent) < MAX_EVENTS and ((room := room - len(queue[0].data) - 1) >= 0 or not sent):
            sent.append(queue.popleft())
        self._unanswered = Events(self._requests, [one.data for one in sent], self._events), sent
        self._requests, self._events = self._requests + 1, self._events + len(sent)
        return self._unanswered

    def close(self) -> None:
        self._connection.close()
