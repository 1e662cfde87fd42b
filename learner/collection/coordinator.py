"""The learner's side of the protocol, without I/O: messages and the time go in, run states and assignments come out."""

import itertools
import math

from msgspec.structs import replace

from rollmq.learner.collection.clients.table import ClientTable
from rollmq.learner.collection.deadline import Progress
from rollmq.learner.collection.fleet.exactness import Exactness
from rollmq.learner.collection.fleet.leases import LeaseTable
from rollmq.learner.collection.fleet.membership import LearnerIdentity, Membership
from rollmq.learner.collection.fleet.profiler import Profiler
from rollmq.learner.collection.fleet.stream_credit import (
    MAX_AHEAD_BYTES,
    MAX_EXTERNAL_STEPS,
    credit_gateways,
    credit_workers,
)
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.collection.ingest import Ingest
from rollmq.learner.collection.order_tracker import OrderTracker
from rollmq.learner.collection.snapshot import SamplerProgress, Snapshot
from rollmq.learner.events.event import Notices
from rollmq.learner.recovery.failures import FailureHandler
from rollmq.learner.stepping.step_tracker import StepTracker
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.data_messages import Frames
from rollmq.schemas.wire.messages import HEARTBEAT_SECONDS, Assignment, Broker, Busy, Death, Report, RunState, ToWorker
from rollmq.schemas.wire.orders import Order

HEARTBEATS_PER_SECOND = 250  # of a whole fleet: a larger one repeats itself less often, to spare Redis
MAX_HEARTBEAT_SECONDS = 10.0
QUEUED_SECONDS = 0.5e-3  # for each worker: a message that seems lost may only wait behind those of the others


class Coordinator:
    def __init__(
        self, learner: LearnerIdentity, settings: SamplingSettings, progress: SamplerProgress, spaces: EnvSpaces | None
    ) -> None:
        self.incarnation, self.settings = learner.incarnation, settings
        self.spec = replace(settings.spec(), knows_clients=settings.external)
        self.notices: Notices = []  # for the user, and for the run's lasting events
        self.closed = False
        self._counter = itertools.count(1)  # of revisions and tokens
        self.profiler, self.progress = Profiler(), Progress(settings.step_timeout)
        self.clients = ClientTable(self.spec.client_wait, self.spec.pace_clients, self.notices)
        self.order_tracker = (
            StepTracker(self.spec, self.incarnation)
            if self.spec.stepped
            else OrderTracker(self.spec, progress.snapshot, not settings.no_replay, self.clients)
        )
        self.leases = LeaseTable(self.spec, self.order_tracker, self._counter)
        self.exactness = Exactness(learner.fingerprint, progress, settings.allow_other_code, self.notices)
        self.membership = Membership(learner, settings, self.leases, self.exactness, self.notices)
        self.failures = FailureHandler(self.spec, self.membership, self.leases, self.order_tracker)
        self._ingest = Ingest(self.spec, self.membership, self.order_tracker, self.profiler)
        if spaces:
            self.membership.set_spaces(spaces)
        self._now = 0.0
        self._run_state_sent_at = -math.inf
        self._first_order, self._last_order = 0, -1
        self._last_order_flushed = False
        self._awaited_clients: tuple[str, ...] = ()  # as the gateways were last told

    # From the sampler.

    def issue(self, order: Order, rewind_to: Snapshot | None = None) -> None:
        """Opens an order, unless it is open already. With `rewind_to`, all since that snapshot is withdrawn first."""
        if order.number <= self._last_order:
            return
        self._last_order = order.number
        if order.native:
            self.membership.require_kernels()
        if order.tasks_name:
            self.membership.require_stored_tasks()
        if rewind_to is not None:
            self._first_order = order.number
            self.order_tracker.rewind(rewind_to)
            self.failures.reset()
            self.leases.renew_all()
        self._assign(rebalance=True)
        stream = self.order_tracker.stream
        self._last_order_flushed = stream is not None and stream.flush_epoch != order.flush_epoch
        self.order_tracker.issue(order)
        self._run_state_sent_at = -math.inf

    def close(self) -> None:
        self.closed, self._run_state_sent_at = True, -math.inf

    # From the fleet.

    def receive(self, message: Report | Busy | Death | Broker, now: float) -> None:
        self._now = now
        if isinstance(message, Broker):
            self.membership.hear_broker(message, now)
        elif isinstance(message, Busy):
            self.membership.hear_busy(message, now)
            if worker := self.membership.workers.get(message.worker):
                self.progress.note_busy(worker, message, now)
        elif isinstance(message, Death):
            self.failures.worker_died(message, now)
        elif worker := self.membership.hear_report(message, now):
            self.failures.watch_memory(worker)
            self.progress.note_report(worker)
            for failure in message.failures:
                if worker.holds(failure.slot, failure.token):
                    self.failures.env_failed(worker, failure, now)

    def accept(self, frames: Frames, now: float) -> None:
        """Takes a data message."""
        self._now = self.clients.now = now
        if self._ingest.accept(frames, now):
            self.failures.note_progress()

    # To the fleet.

    def tick(self, now: float) -> list[ToWorker]:
        """Assignments come before the run state, so that nobody starts an order on a lease that it has just lost."""
        self._now, membership = now, self.membership
        if isinstance(self.order_tracker, StepTracker) and self.order_tracker.note_answers(membership, now):
            self.failures.note_progress()
        membership.expire(now, self.failures.worker_lost)
        self.failures.tell_of_restores(now)
        overdue = now - QUEUED_SECONDS * len(membership.workers)
        for worker in membership.workers.values():
            if overdue >= worker.resend_at and membership.brokers:
                worker.ask_for_resend(next(self._counter), now)
        self._assign(membership.unbalanced)
        self.progress.note_deliveries(self.order_tracker.advances)
        self.progress.note_level("leases", len(self.order_tracker.histories) - len(self.leases.free))
        if isinstance(self.order_tracker, StepTracker):
            self.order_tracker.give_routes(membership)
        self.clients.now = now
        if self.clients.awaited:
            self.order_tracker.fill_from_backlog()  # the wait may be over
        if self.order_tracker.stream:
            self._give_credit(self.order_tracker.stream)
        outgoing: list[ToWorker] = [
            self._assignment(one) for one in membership.workers.values() if one.needs_assignment
        ]
        if membership.changed or now - self._run_state_sent_at >= 1.25 * self._heartbeat:
            self._run_state_sent_at, membership.changed = now, False
            outgoing.append(self._run_state())
        return outgoing

    def _assign(self, rebalance: bool) -> None:
        if not (self.leases.free or rebalance) or self.failures.error or self.closed:
            return
        if self.membership.expects_more(self._now):
            return
        workers = self.membership.able_to_lease()
        self.leases.place([slot for slot in self.leases.free if self.failures.may_retry(slot, self._now)], workers)
        if rebalance and not self.leases.free:
            self.membership.unbalanced = False
            self.leases.rebalance(workers)

    def _give_credit(self, order: Order) -> None:
        """One batch ahead hides the update. More would only age, and where tasks keep changing all would be lost."""
        missing, backlog = self.order_tracker.missing_steps, self.order_tracker.backlog_steps
        most_ahead = int(MAX_AHEAD_BYTES / self._ingest.bytes_per_step)
        ahead = min(order.stream, most_ahead) if order.max_lag and not self._last_order_flushed else 0
        workers = [worker for worker in self.membership.workers.values() if not worker.is_gateway]
        credit_workers(workers, order.stream, missing, spare=ahead - backlog)
        room = 0 if self.spec.pause else ahead if self.spec.pace_clients else min(most_ahead, MAX_EXTERNAL_STEPS)
        credit_gateways(
            self.membership.gateways, missing, room - backlog, self.clients.awaited != self._awaited_clients
        )
        self._awaited_clients = self.clients.awaited

    @property
    def _heartbeat(self) -> float:
        slowest = min(self.settings.worker_timeout / 4, MAX_HEARTBEAT_SECONDS)
        return max(min(len(self.membership.workers) / HEARTBEATS_PER_SECOND, slowest), HEARTBEAT_SECONDS)

    def _run_state(self) -> RunState:
        membership = self.membership
        return RunState(
            incarnation=self.incarnation,
            revision=next(self._counter),
            spec=self.spec,
            brokers=tuple(sorted(broker.front for broker in membership.brokers)),
            orders=tuple(replace(one, tasks=()) if one.tasks_name else one for one in self.order_tracker.orders),
            closed=self.closed,
            spaces=None if all(gateway.admitted for gateway in membership.gateways) else membership.spaces,
            broker_keys={broker.front: broker.key for broker in membership.brokers if broker.key},
            heartbeat=self._heartbeat,
        )

    def _assignment(self, worker: WorkerState) -> Assignment:
        worker.needs_assignment, worker.unacknowledged_bytes = False, 0
        worker.revision, worker.assigned_at = next(self._counter), self._now
        return Assignment(
            incarnation=self.incarnation,
            worker=worker.identity.name,
            revision=worker.revision,
            tokens=dict(worker.tokens),
            leases=tuple(worker.unconfirmed.values()),
            received=worker.received,
            admitted=worker.admitted,
            first_order=self._first_order,
            resends=worker.resends,
            refusal=worker.refusal,
            credit=worker.credit,
            # The assignment may arrive before the run state that has the new weights.
            credit_from=self._last_order if self.order_tracker.stream else 0,
            evaluates=worker.evaluates,
            awaited_clients=self.clients.awaited if worker.is_gateway else (),
        )
