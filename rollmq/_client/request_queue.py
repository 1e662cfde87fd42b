"""Brings a client's events to the gateway once each, across threads, timeouts and restarts."""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from rollmq._client.connection import GatewayConnection
from rollmq.schemas.errors import Error
from rollmq.schemas.wire.client_protocol import MAX_EVENTS, Act, Event, Events, GetPolicy, Result, Reward, Start

log = logging.getLogger("rollmq")

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Posted:
    event: Event
    data: bytes
    awaited: bool
    result: Result | None = None


class RequestQueue:
    """Whichever thread holds the lock sends all that is queued, so calls that overlap share a request."""

    def __init__(self, connection: GatewayConnection, timeout: float, restarts: Callable[[], list[Start]]) -> None:
        self._connection, self._timeout, self._restarts = connection, timeout, restarts
        self._sending = threading.Lock()  # whoever holds it has a deadline
        self._queue: deque[Posted] = deque()
        self._in_flight: list[Posted] = []
        self._numbers, self._number = itertools.count(), 0
        self.on_result: Callable[[Event, Result], None] = lambda *_: None
        self.version = self.flush_epoch = -1
        self.gateway = ""
        self.sent_at = time.monotonic()
        self._retrying(lambda _: None, self.sent_at + timeout)
        self.welcome = connection.welcome

    @property
    def queued(self) -> int:
        return len(self._queue)

    def post(self, new: Sequence[Event], awaited: bool = True) -> list[Posted]:
        posted = [Posted(event, msgspec.json.encode(event), awaited) for event in new]
        self._queue.extend(posted)
        return posted

    def wait(self, posted: Sequence[Posted] = (), seconds: float | None = None) -> None:
        """Until these have their results. Without any, it sends all that is queued, and hears of the version."""
        deadline = time.monotonic() + (seconds or self._timeout)
        with self._sending:
            if not posted:
                posted = self._queue.copy()
                self._retrying(self._send, deadline)
            while any(one.result is None for one in reversed(posted)):
                self._retrying(self._send, deadline)

    def policy(self) -> dict[str, Any]:
        with self._sending:
            request = self._connection.request
            return self._retrying(lambda deadline: request(GetPolicy(), deadline), time.monotonic() + self._timeout)

    def _retrying(self, action: Callable[[float], T], deadline: float) -> T:
        while True:
            try:
                self._connection.connect(deadline)
                if self._connection.welcome["gateway"] != self.gateway:
                    self._switch_gateway(self._connection.welcome)
                return action(deadline)
            except OSError as error:
                self._connection.lost(error, deadline)

    def _switch_gateway(self, welcome: dict[str, Any]) -> None:
        """A new gateway is told of the running episodes. Steps that the old one may have had are not sent again."""
        if self.gateway:
            if any(welcome[key] != self.welcome[key] for key in ("spaces", "agent_policies")):
                raise Error(f"The run at {self._connection.address} now has other spaces. Make a new Client.")
            waiting = [*self._in_flight, *(self._queue.popleft() for _ in range(len(self._queue)))]
            kept = [one for one in waiting if not _is_past(one.event)]
            for one in waiting:
                one.result = Result() if _is_past(one.event) else None
            starts = [Posted(start, msgspec.json.encode(start), False) for start in self._restarts()]
            kept = [one for one in kept if not (isinstance(one.event, Start) and one.event.began)]
            self._queue.extendleft(reversed(starts + kept))
            self._in_flight, self.version = [], -1
        self.gateway = welcome["gateway"]

    def _send(self, deadline: float) -> None:
        if not self._in_flight:
            self._number, room = next(self._numbers), self._connection.welcome["max_bytes"] - 100
            while self._queue and len(self._in_flight) < MAX_EVENTS:
                if (room := room - len(self._queue[0].data) - 1) < 0 and self._in_flight:
                    break
                self._in_flight.append(self._queue.popleft())
        reply = self._connection.request(
            Events(self._number, [msgspec.Raw(one.data) for one in self._in_flight]), deadline
        )
        self.version, self.flush_epoch, self.sent_at = reply["version"], reply["era"], time.monotonic()
        in_flight, self._in_flight = self._in_flight, []
        for one, fields in zip(in_flight, reply["results"], strict=True):
            one.result = Result(**{key: value for key, value in fields.items() if key in Result.__struct_fields__})
            self.on_result(one.event, one.result)
            if one.result.error and not one.awaited and not one.result.error.startswith("unknown episode"):
                log.warning("The gateway refused a step of episode %r: %s", one.event.episode, one.result.error)

    def close(self) -> None:
        self._connection.close()


def _is_past(event: Event) -> bool:
    return isinstance(event, Reward) or (isinstance(event, Act) and event.action is not None)
