"""The worker's side of the protocol, without I/O: messages and the time go in, reports and data messages come out."""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rollmq.schemas.errors import Error
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.policy_file import Network
from rollmq.schemas.wire import step_messages
from rollmq.schemas.wire.messages import HEARTBEAT_SECONDS, Assignment, Identity, Memory, Report, RunState, ToWorker
from rollmq.schemas.wire.orders import Order, Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.schemas.wire.stored_tasks import decode_tasks
from rollmq.workers.fragment_source import FragmentSource, Leases
from rollmq.workers.outbox import Outbox
from rollmq.workers.stepping.server import StepServer

Fetch = Callable[[str], Network | None]  # by a graph's name; None if it cannot be had now
FetchBytes = Callable[[str], bytes | None]
MakeSource = Callable[[RunSpec], FragmentSource | StepServer]

CUT_SECONDS = 1.0  # a long order is delivered in parts, so that a crash costs little of it
STREAM_CUT_SECONDS = 0.1
# A cut and a report each name every instance. For thousands they are made less often, by so many seconds for each.
CUT_PACE, REPORT_PACE = 500e-6, 25e-6


@dataclass
class _WorkTime:
    """Seconds, which tell the learner what limits the run."""

    total: float = 0.0
    unreported: float = 0.0
    unreported_inference: float = 0.0

    def add(self, seconds: float, networks: Iterable[Network]) -> None:
        self.total += seconds
        self.unreported += seconds
        for network in networks:
            self.unreported_inference += network.seconds
            network.seconds = 0.0

    def take(self) -> tuple[float, float]:
        taken = self.unreported, self.unreported_inference
        self.unreported = self.unreported_inference = 0.0
        return taken


class Session(ABC):
    """A worker's dealings with one incarnation of the learner: its leases and its reports."""

    def __init__(self, identity: Identity, run_state: RunState, leases: Leases) -> None:
        self.identity, self.run_state, self.leases = identity, run_state, leases
        self.outbox = Outbox(identity.name, identity.ticket)
        self._assignment = Assignment(run_state.incarnation, identity.name, 0, {}, (), 0, admitted=False)
        self.memory = Memory()  # whoever does the I/O measures it
        self._reports = 0
        self._first_fingerprint: Fingerprint | None = None
        self._last_news: object = None
        self._last_report_at = 0.0

    def receive(self, message: ToWorker) -> None:
        if isinstance(message, RunState):
            if message.revision > self.run_state.revision:
                self.run_state = message
        elif message.revision > self._assignment.revision:
            self._take_assignment(message)

    def _take_assignment(self, new: Assignment) -> None:
        if new.refusal:
            raise Error(f"The learner refused this worker: {new.refusal}")
        old, self._assignment = self._assignment, new
        self.outbox.acknowledge(new.received)
        if new.resends and new.resends != old.resends:
            self.outbox.resend()
        self.leases.drop([slot for slot in old.tokens if slot not in new.tokens])
        self.leases.open([lease for lease in new.leases if old.tokens.get(lease.slot) != lease.token])

    @property
    def evaluates(self) -> bool:
        return self._assignment.evaluates

    @property
    def awaited_clients(self) -> tuple[str, ...]:
        return self._assignment.awaited_clients

    def report(self, now: float, leaving: bool = False, urgent: bool = False) -> Report | None:
        """One at once when there is news, and otherwise one for each heartbeat."""
        leases, assignment = self.leases, self._assignment
        confirms = assignment.revision if assignment.leases else 0
        news = confirms, bool(leases.build_seconds), leases.building, tuple(leases.failures), leases.fingerprint
        heartbeat, paced = self.run_state.heartbeat, REPORT_PACE * len(leases.build_seconds)
        heartbeat_due = now - self._last_report_at >= max(heartbeat, min(paced, 4 * HEARTBEAT_SECONDS))
        if not (news != self._last_news or heartbeat_due or leaving or urgent):
            return None
        self._last_news, self._last_report_at = news, now
        self._reports += 1
        self._first_fingerprint = self._first_fingerprint or leases.fingerprint
        learner_knows_code = assignment.admitted and leases.fingerprint == self._first_fingerprint
        return Report(
            incarnation=self.run_state.incarnation,
            worker=self.identity,
            serial=self._reports,
            revision=assignment.revision,
            sent=self.outbox.last_number,
            acknowledged=self.outbox.acknowledged,
            ready=dict(leases.build_seconds),
            failures=tuple(leases.failures.values()),
            spaces=None if assignment.admitted else leases.spaces,
            replayable=leases.replayable,
            leaving=leaving,
            fingerprint=None if learner_knows_code else leases.fingerprint,
            memory=self.memory,
            **self._progress(),
            **leases.restore_progress(),
        )

    @abstractmethod
    def _progress(self) -> dict[str, Any]:
        """The fields of a report that depend on the kind of work."""

    @abstractmethod
    def drain(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...


class OrderSession(Session):
    """It works on the learner's orders, and posts fragments."""

    def __init__(
        self, identity: Identity, run_state: RunState, source: FragmentSource, fetch: Fetch, fetch_bytes: FetchBytes
    ) -> None:
        super().__init__(identity, run_state, source.leases)
        self.source, self._fetch, self._fetch_bytes = source, fetch, fetch_bytes
        self._tasks: dict[str, tuple[Task, ...]] = {}  # the last that were fetched, by name
        self._networks: dict[str, Network] = {}
        self._time = _WorkTime()
        self._last_cut_at = 0.0

    @property
    def streaming(self) -> bool:
        return any(order.stream for order in self.run_state.orders)

    def work(self, seconds: float, clock: Callable[[], float]) -> bool:
        """Builds or steps for about this long. False if nothing more can be done until the learner is heard."""
        source, started, previous = self.source, clock(), self.source.order
        if source.working and previous and not self._is_wanted(previous):
            source.abandon()
        if self.outbox.full:
            return False
        if order := self._next_order():
            if not source.working:
                self._last_cut_at = started
            source.begin(order, self._networks, [other for other in self._orders if other.number < order.number])
        elif not source.leases.building or source.working:
            return False

        # In a stream, rows age with each version, so those of the last one leave at once.
        superseded = bool(order and order.stream and order is not previous)
        source.run(0 if superseded else seconds, self._credit)
        out_of_credit = self._credit <= 0
        if order:
            self._time.add(clock() - started, self._networks.values())
            interval = max(CUT_SECONDS, CUT_PACE * len(source.leases.build_seconds))
            overdue = clock() - self._last_cut_at >= (STREAM_CUT_SECONDS if self.streaming else interval)
            if source.cut_due or superseded or out_of_credit or overdue:
                self._last_cut_at = clock()
                self._cut()
        return source.leases.building or not out_of_credit

    def drain(self) -> bool:
        """Begins no step, and posts those that are made. True once the learner has them all."""
        order = self.source.order
        if not order or not self._is_wanted(order):
            return not self.outbox
        if settled := self.source.settle():
            self._cut()
        return settled and not (self.outbox or self.source.uncut_steps)  # an env inside a reset may still have some

    def _cut(self) -> None:
        for group in self.source.cut():
            self.outbox.add(group, self.run_state, self._time.take(), self.source.inexact_causes)

    @property
    def _orders(self) -> list[Order]:
        return [order for order in self.run_state.orders if order.number >= self._assignment.first_order]

    def _is_wanted(self, order: Order) -> bool:
        """Whether the order, or the stream that it belongs to, is still open."""
        return any(other.number == order.number or (other.stream and order.stream) for other in self.run_state.orders)

    def _next_order(self) -> Order | None:
        source = self.source
        under_way = source.order if source.working else None
        if under_way and not under_way.stream:
            wanted: Order | None = under_way
        else:
            wanted = next(filter(source.owes, self._orders), None)
        if wanted and source.order and wanted.number == source.order.number:
            wanted = source.order
        # A stream's graph may be gone before it is fetched. A newer order is then on its way.
        for order in (wanted, under_way):
            whole = self._with_tasks(order) if order and self._assignment.admitted else None
            if whole and self._load_networks(whole):
                return whole
        return None

    def _with_tasks(self, order: Order) -> Order | None:
        if order.tasks or not (name := order.tasks_name):
            return order
        if name not in self._tasks:
            if (data := self._fetch_bytes(name)) is None:
                return None
            self._tasks = {name: decode_tasks(name, data)}
        return replace(order, tasks=self._tasks[name])

    def _load_networks(self, order: Order) -> bool:
        missing = order.graphs - self._networks.keys()
        if missing and not self.source.working:
            self.source.release_networks()  # so that a large policy's old weights are gone when its new ones come
            self._networks = {name: network for name, network in self._networks.items() if name in order.graphs}
        for name in missing:
            if (network := self._fetch(name)) is None:
                return False
            self._networks[name] = network
        self._networks = {name: self._networks[name] for name in order.graphs}
        return True

    @property
    def _credit(self) -> int:
        """The steps that it may still make."""
        order = self.source.order
        if not (order and order.stream):
            return sys.maxsize
        if order.number < self._assignment.credit_from:
            return 0
        return self._assignment.credit - self.outbox.steps - self.source.uncut_steps

    def _progress(self) -> dict[str, Any]:
        source = self.source
        version = source.order.version if source.order else 0
        step_seconds = self._time.total / max(source.steps, 1)
        return {"step_seconds": step_seconds, "version": version, "uncut_steps": source.uncut_steps}

    def close(self) -> None:
        self.source.close()


class StepSession(Session):
    """It steps the envs as the learner's requests say."""

    def __init__(self, identity: Identity, run_state: RunState, server: StepServer) -> None:
        super().__init__(identity, run_state, server)
        self.server = server
        self.requests = 0
        self._seconds = 0.0

    def take(self, data: bytes) -> bytes | None:
        """Begins a request. Returns a reply that it has made before."""
        request = step_messages.decode_request(data)
        if request.incarnation != self.run_state.incarnation:
            return None
        self.requests += 1
        return self.server.take(request)

    def work(self, wait: float, clock: Callable[[], float]) -> bytes | None:
        """Builds or calls envs, and returns the reply once it is whole."""
        started, counts = clock(), not self.server.building
        reply = self.server.advance(wait)
        self._seconds += (clock() - started) * counts
        return reply

    def drain(self) -> bool:
        """The learner has the log of all that was answered, and asks the next holder for the rest."""
        return True

    def _progress(self) -> dict[str, Any]:
        server = self.server
        step_seconds = self._seconds / max(server.steps, 1)
        return {"step_seconds": step_seconds, "answering": server.answering, "inexact_causes": server.inexact_causes}

    def close(self) -> None:
        self.server.close()


class Worker:
    """Follows whichever learner holds the run, and starts afresh with each."""

    def __init__(
        self, identity: Identity, make_source: MakeSource, fetch: Fetch, fetch_bytes: FetchBytes = lambda name: None
    ) -> None:
        self._identity, self._make_source, self._fetch, self._fetch_bytes = identity, make_source, fetch, fetch_bytes
        self.session: Session | None = None
        self._past_incarnations: deque[str] = deque(maxlen=64)

    def receive(self, message: ToWorker) -> None:
        if message.incarnation in self._past_incarnations:
            return
        if self.session and self.session.run_state.incarnation == message.incarnation:
            self.session.receive(message)
        elif isinstance(message, RunState):
            self.end()
            if isinstance(source := self._make_source(message.spec), StepServer):
                self.session = StepSession(self._identity, message, source)
            else:
                self.session = OrderSession(self._identity, message, source, self._fetch, self._fetch_bytes)

    def end(self) -> None:
        if session := self.session:
            self.session = None
            self._past_incarnations.append(session.run_state.incarnation)
            session.close()
