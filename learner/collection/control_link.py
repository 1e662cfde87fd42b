"""Joins the coordinator to Redis: it sends what the coordinator has to say, and hands it what the fleet has said."""

import contextlib
import math
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollmq.brokers.control.redis_connection import RedisDown
from rollmq.brokers.control.redis_messaging import LearnerControl
from rollmq.brokers.control.redis_policies import CHUNK_BYTES
from rollmq.brokers.control.redis_url import redact
from rollmq.brokers.data.sockets import validation_error
from rollmq.brokers.security.credentials import Credentials
from rollmq.brokers.security.senders import overreach
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.events.event import EventQueue
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import Assignment, Broker, Busy, Death, Message, NewTasks, Report, ToWorker
from rollmq.schemas.wire.run_spec import CHUNKS_REVISION

MAX_LOSSES, LOSS_SECONDS = 3, 10.0  # of policies. A restart or a failover accounts for one loss, and no more
_EVICTS = "keeps losing this run's policies, so it probably evicts keys. Raise its maxmemory"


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
    """What the caller's thread shares with `rollmq status` and `rollmq tasks`. Each dict is replaced whole."""

    fleet: dict[str, Any] = field(default_factory=dict)  # the whole status, as it was last written
    training: dict[str, Any] = field(default_factory=dict)  # what the training loop adds to it
    new_tasks: NewTasks | None = None  # the last request of `rollmq tasks`
    pace: Callable[[], dict[str, Any]] = dict  # a training run's share done, present speed and time left
    events: EventQueue = field(default_factory=EventQueue)


def _problem_with(broker: Broker, keys: Credentials | None) -> str:
    backs = broker.back, *(broker.relay or ())[1:]
    return next(filter(None, (validation_error(back, broker.key, keys) for back in backs)), "")


class ControlLink:
    def __init__(self, coordinator: Coordinator, endpoint: Endpoint, status: LiveStatus) -> None:
        self._coordinator, self._endpoint, self._status = coordinator, endpoint, status
        self._control = LearnerControl(endpoint.login, endpoint.run, coordinator.incarnation)
        self.outage = ""  # what is wrong with Redis, while it does not answer
        self._evicts, self._earlier_losses, self._counted_since = False, 0, 0.0
        self._control.claim(coordinator.settings.connect_timeout)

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
            reports = self._control.exchange(outgoing, graphs, status, read=read, whole=self._needs_whole(graphs))
        except RedisDown as error:
            self._note_outage(error, outgoing)
            return
        self.outage, heard = "", []
        self._watch_losses(now)
        for name, count in self._control.policies.chunks_written.items():
            self._coordinator.progress.note_level(("chunks", name), count)
        for sender, data in reports:
            try:
                if problem := overreach(sender, report := messages.decode(data)):
                    raise ProtocolError(problem)
                heard.append(report)
            except ProtocolError as error:
                self._coordinator.notices.append(f"Ignored a peer: {error}")
        # A worker's last report comes before the news of its death.
        for message in sorted(heard, key=lambda message: not isinstance(message, Report)):
            self._dispatch(message, now)

    def _needs_whole(self, graphs: Mapping[str, bytes]) -> bool:
        """Whether a policy would go in chunks, which some worker is too old to read."""
        workers = self._coordinator.membership.workers.values()
        return any(len(graph) > CHUNK_BYTES for graph in graphs.values()) and any(
            worker.identity.spec_revision < CHUNKS_REVISION and not worker.refusal for worker in workers
        )

    def _watch_losses(self, now: float) -> None:
        losses = self._control.policies.losses
        if (evicts := losses - self._earlier_losses >= MAX_LOSSES) or now - self._counted_since >= LOSS_SECONDS:
            self._evicts, self._earlier_losses, self._counted_since = evicts, losses, now
        if evicts:
            self._coordinator.notices.append(f"Redis {_EVICTS}")

    @property
    def obstacle(self) -> str:
        """What a caller waits for, if that is Redis."""
        return self.outage or (f"Redis, which {_EVICTS}" if self._evicts else "")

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
            self._coordinator.notices.append(f"Lost Redis at {redact(self._endpoint.url)}: {error}. Trying again")
        self.outage = f"Redis at {redact(self._endpoint.url)}: {error}"
        for message in lost:
            if isinstance(message, Assignment) and (worker := self._coordinator.membership.workers.get(message.worker)):
                worker.assigned_at = -math.inf  # its next report then brings it a new one

    def close(self) -> None:
        with contextlib.suppress(Error):
            self._control.close()
