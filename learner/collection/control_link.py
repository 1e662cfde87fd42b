"""Joins the coordinator to Redis: it sends what the coordinator has to say, and hands it what the fleet has said."""

import contextlib
import logging
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollmq.brokers.control.redis_connection import RedisDown, redact
from rollmq.brokers.control.redis_messaging import LearnerControl
from rollmq.brokers.data.sockets import validation_error
from rollmq.brokers.security.credentials import Credentials
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import Assignment, Broker, Busy, Death, Message, NewTasks, Report, ToWorker

log = logging.getLogger("rollmq")


@dataclass(frozen=True)
class Endpoint:
    """Where a run meets."""

    url: str  # as the user gave it
    login: str  # the same with its secrets, which is never shown
    run: str
    keys: Credentials | None = None

    def command(self, role: str, *arguments: str) -> str:
        """The command line that would add a worker or a broker to the run."""
        keys = ["--keys", f"{role}.key"] if self.keys else []
        return shlex.join(["rollmq", role, *arguments, "--redis", redact(self.url), "--run", self.run, *keys])


@dataclass
class LiveStatus:
    """What the caller's thread shares with `rollmq status` and `rollmq tasks`. Each field is replaced whole."""

    fleet: dict[str, Any] = field(default_factory=dict)  # the whole status, as it was last written
    training: dict[str, Any] = field(default_factory=dict)  # what the training loop adds to it
    new_tasks: NewTasks | None = None  # the last request of `rollmq tasks`


def _problem_with(broker: Broker, keys: Credentials | None) -> str:
    backs = broker.back, *(broker.relay or ())[1:]
    return next(filter(None, (validation_error(back, broker.key, keys) for back in backs)), "")


class ControlLink:
    def __init__(self, coordinator: Coordinator, endpoint: Endpoint, status: LiveStatus) -> None:
        self._coordinator, self._endpoint, self._status = coordinator, endpoint, status
        self._control = LearnerControl(endpoint.login, endpoint.run, coordinator.incarnation)
        self.outage = ""  # what is wrong with Redis, while it does not answer
        self._control.claim()

    def exchange(
        self,
        outgoing: list[ToWorker],
        graphs: Mapping[str, bytes],
        status: dict[str, Any] | None,
        read: bool,
        now: float,
    ) -> None:
        """Writes the messages and any status. With `read`, it also takes the fleet's reports."""
        try:
            reports = self._control.exchange(outgoing, graphs, status, read=read)
        except RedisDown as error:
            self._note_outage(error, outgoing)
            return
        self.outage, heard = "", []
        for data in reports:
            try:
                heard.append(messages.decode(data))
            except ProtocolError as error:
                self._coordinator.notices.append(f"Ignored a peer: {error}")
        # A worker's last report comes before the news of its death.
        for message in sorted(heard, key=lambda message: not isinstance(message, Report)):
            self._dispatch(message, now)

    def _dispatch(self, message: Message, now: float) -> None:
        keys = self._endpoint.keys
        if isinstance(message, NewTasks):
            self._status.new_tasks = message
        elif isinstance(message, Broker) and (problem := _problem_with(message, keys)):
            self._coordinator.notices.append(f"Ignored a peer: {problem}")
        elif isinstance(message, Report | Busy | Death | Broker):
            self._coordinator.receive(message, now)

    def _note_outage(self, error: RedisDown, lost: list[ToWorker]) -> None:
        if not self.outage and not self._coordinator.closed:
            log.warning("Lost Redis at %s: %s. Trying again", redact(self._endpoint.url), error)
        self.outage = f"Redis at {redact(self._endpoint.url)}: {error}"
        for message in lost:
            if isinstance(message, Assignment) and (worker := self._coordinator.membership.workers.get(message.worker)):
                worker.assigned_at = -math.inf  # its next report then brings it a new one

    def close(self) -> None:
        with contextlib.suppress(Error):
            self._control.close()
