"""Which workers and brokers belong to the run: their joining, their admission or refusal, and their leaving."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from rollmq.learner.collection.fleet.exactness import Exactness
from rollmq.learner.collection.fleet.leases import LeaseTable
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.events.event import Event, Notices
from rollmq.native import kernels_version
from rollmq.schemas.env_arguments import has_tags
from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.rows import PolicyLayouts, policy_layouts
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.wire.messages import Broker, Busy, Report
from rollmq.schemas.wire.run_spec import STORED_TASKS_REVISION, VARYING_REVISION
from rollmq.schemas.wire.step_messages import STEP_PROTOCOL
from rollmq.schemas.wire.wrapper_calls import same_wrappers, wrapper_flags

BROKER_TIMEOUT = 2.0
HOLD_SECONDS = 3.0  # how long free slots wait for a local worker that is starting
GATHER_SECONDS = 0.3  # and for the rest of a fleet, after its first worker
MAX_SILENT_GATEWAYS = 1024
ONE_COPY_ADVICE = "If the simulator allows only one copy in a process, pass --env-concurrency processes"
_CANNOT_FETCH = "its rollmq is too old to fetch the run's tasks, which are too large to go with each order. Upgrade it"
_CANNOT_CARRY = "its rollmq is too old to carry the run's Text or Sequence observations. Upgrade it"


@dataclass(frozen=True)
class LearnerIdentity:
    """What the learner knows of itself, against which it checks the workers that come."""

    incarnation: str
    env_id: str = ""  # empty unless the env is surely a Gymnasium id
    local_workers: int = 0  # how many it has started
    fingerprint: Fingerprint = field(default_factory=Fingerprint)


class Membership:
    def __init__(
        self,
        learner: LearnerIdentity,
        settings: SamplingSettings,
        leases: LeaseTable,
        exactness: Exactness,
        notices: Notices,
    ) -> None:
        self.learner, self._settings, self._spec = learner, settings, settings.spec()
        self._leases, self.exactness, self.notices = leases, exactness, notices
        self.workers: dict[str, WorkerState] = {}  # gateways too
        self.brokers: dict[Broker, float] = {}  # when each was last heard
        self._refused_brokers: set[Broker] = set()
        self.spaces: EnvSpaces | None = None  # those of the first worker that is admitted
        self.layouts: list[PolicyLayouts] = []
        self.changed = False  # whether the fleet should get a new run state at once
        self.unbalanced = False
        self.has_lost_own_worker = False
        self._gone: deque[str] = deque(maxlen=4096)
        self._silent_gateways: dict[str, WorkerState] = {}
        self._hold_until = 0.0
        self._kernels = 0  # the version that workers need, once the run has a native policy
        self._has_stored_tasks = False

    def set_spaces(self, spaces: EnvSpaces) -> None:
        self.layouts = policy_layouts(spaces, self._spec)  # first, because another thread waits for `spaces`
        self.spaces, self.changed = spaces, True
        self._refuse_unfit_workers()

    def require_stored_tasks(self) -> None:
        if not self._has_stored_tasks:
            self._has_stored_tasks = True
            self._refuse_unfit_workers()

    def require_kernels(self) -> None:
        if not self._kernels:
            self._kernels = kernels_version()
            self._refuse_unfit_workers()

    def _refuse_unfit_workers(self) -> None:
        for worker in self.workers.values():
            if not worker.refusal and (reason := self._unmet_need(worker)):
                self.refuse(worker, reason)

    def _unmet_need(self, worker: WorkerState) -> str:
        """What its rollmq lacks, of the needs that show only once the run is under way."""
        identity = worker.identity
        if self.spaces and identity.spec_revision < VARYING_REVISION and self.spaces.varies:
            return _CANNOT_CARRY
        if self._has_stored_tasks and identity.spec_revision < STORED_TASKS_REVISION:
            return _CANNOT_FETCH
        if self._kernels and identity.kernels != self._kernels:
            return _lacks_engine(worker)
        return ""

    @property
    def gateways(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.is_gateway and not worker.refusal]

    @property
    def local_workers_missing(self) -> bool:
        return sum(worker.local for worker in self.workers.values()) < self.learner.local_workers

    def shares_process(self, worker: WorkerState, slot: int) -> bool:
        """Whether the env of this slot came after another in the worker's own process."""
        return self._spec.concurrency != "processes" and any(other < slot for other in worker.tokens)

    def expects_more(self, now: float) -> bool:
        """Whether free slots should be kept for workers that are about to come."""
        return now < self._hold_until and (not self.learner.local_workers or self.local_workers_missing)

    def able_to_lease(self) -> dict[str, WorkerState]:
        # A remote worker must not set the spaces of a run that has workers of its own.
        anybody = self.spaces is not None or not self.learner.local_workers
        return {
            name: worker
            for name, worker in self.workers.items()
            if not (worker.refusal or worker.is_gateway) and (anybody or worker.local)
        }

    def hear_broker(self, broker: Broker, now: float) -> None:
        if self._spec.stepped:
            if not broker.relay:
                self._refuse_broker(broker)
                return
            broker = Broker(*broker.relay, broker.key)
        if broker not in self.brokers:
            self.changed = True
            for worker in self.workers.values():
                worker.hasten_resend(now)
        self.brokers[broker] = now

    def _refuse_broker(self, broker: Broker) -> None:
        if broker not in self._refused_brokers:
            self._refused_brokers.add(broker)
            self.notices.append(
                f"Refused the broker at {broker.front}: it has no relay, which a vector env needs. Start it with "
                "--relay-port, and upgrade its rollmq if that lacks the flag"
            )

    def hear_busy(self, busy: Busy, now: float) -> None:
        if worker := self.workers.get(busy.worker):
            worker.heard_at, worker.busy = now, busy

    def hear_report(self, report: Report, now: float) -> WorkerState | None:
        """Returns its sender, unless the report is out of date or is the sender's last."""
        name = report.worker.name
        if report.incarnation != self.learner.incarnation or name in self._gone:
            return None
        if (silent := self._silent_gateways.get(name)) and report.serial > silent.report.serial:
            self.workers[name], silent.needs_assignment = self._silent_gateways.pop(name), True
            self.notices.append(Event("joined", f"{_title(silent)} is back."))
        if not (worker := self.workers.get(name) or silent):
            worker = self._add(report, now)
        elif report.serial <= worker.report.serial:
            return None
        if report.leaving:
            if not worker.refusal:
                self.notices.append(Event("left", f"{_title(worker)} left."))
            self.mark_gone(name, now)
            return None
        worker.note_report(report, now)
        if report.spaces and worker.tokens and not (worker.admitted or worker.refusal):
            self._admit(worker, report.spaces)
        elif worker.admitted and not worker.refusal and report.fingerprint not in (None, worker.fingerprint):
            self._check_code(worker)
        return worker

    def _add(self, report: Report, now: float) -> WorkerState:
        identity, size = report.worker, self._spec.instance_size
        worker = self.workers[identity.name] = WorkerState(
            identity,
            report,
            heard_at=now,
            local=identity.parent == self.learner.incarnation and not identity.ports,
            max_instances=math.inf if identity.max_slots is None else identity.max_slots // size,
        )
        ours, theirs = self.learner.env_id, identity.env_id
        if worker.is_gateway and not self._settings.external:
            self.refuse(worker, "it is a gateway, and the run was started without --external")
        elif reason := self._unmet_need(worker):
            self.refuse(worker, reason)
        elif worker.is_gateway:
            self._leases.grant_block(worker)
            self.changed = True
        elif self._spec.stepped and identity.step_protocol != STEP_PROTOCOL:
            self.refuse(worker, "its rollmq cannot take a vector env's actions. Install the learner's release there")
        elif ours and theirs and ours != theirs:
            self.refuse(worker, f"its env is {theirs} and the run's is {ours}, so their spaces and rows would differ")
        elif not identity.spec_revision and (flags := self._spec.newer_settings):
            self.refuse(worker, f"its rollmq is too old to know {' and '.join(flags)}. Upgrade it")
        elif not same_wrappers(self._spec.wrappers, identity.wrappers):
            self.refuse(worker, _other_wrappers(self._spec.wrappers, identity.wrappers))
        elif worker.max_instances < 1:
            self.refuse(worker, f"its --max-slots is below the {size} slots of one env object")
        if not worker.refusal:
            replaces = ", in place of one that died" * bool(identity.restarts)
            self.notices.append(Event("joined", f"{_title(worker)} joined{replaces}."))
        if not self._leases.any_granted:
            self._hold_until = now + (HOLD_SECONDS if self.learner.local_workers else GATHER_SECONDS)
        self.unbalanced = True
        return worker

    def _admit(self, worker: WorkerState, spaces: EnvSpaces) -> None:
        try:
            if spaces != self.spaces:  # which have been checked, and take long to format
                policy_layouts(spaces, self._spec)
                theirs = format_spaces(spaces)
        except ProtocolError as error:
            self.refuse(worker, str(error))
            return
        if self.spaces and spaces != self.spaces:
            ours = format_spaces(self.spaces)
            reason = f"its env's spaces differ from the run's. It has {theirs}; the run has {ours}"
            self.refuse(worker, f"{reason}. Start it with the same ENV and --env-arg")
        elif worker.is_gateway or self._check_code(worker):
            if self.spaces is None:
                self.set_spaces(spaces)
            worker.admitted = worker.needs_assignment = self.unbalanced = True

    def _check_code(self, worker: WorkerState) -> bool:
        worker.fingerprint = worker.report.fingerprint
        if not worker.fingerprint and has_tags(self._spec.env_args):
            self.refuse(worker, "its rollmq is too old to read the types of the env's arguments. Upgrade it")
        elif reason := self.exactness.check_worker(worker.fingerprint, worker.identity.host, worker.local):
            self.refuse(worker, reason)
        return not worker.refusal

    def refuse(self, worker: WorkerState, reason: str) -> None:
        worker.refusal, worker.needs_assignment = reason, True
        self.notices.append(f"Refused worker {worker.label}: {reason}")
        self._leases.release_all(worker)

    def mark_gone(self, name: str, now: float, died: bool = False) -> None:
        """For a worker that will never come back, so that its late reports are ignored."""
        if name not in self._gone:
            self._gone.append(name)
        self._silent_gateways.pop(name, None)
        if worker := self.workers.get(name):
            if died and worker.local:
                self._hold_until = now + HOLD_SECONDS
            self._remove(worker)

    def expire(self, now: float, on_loss: Callable[[WorkerState, str, float], None]) -> None:
        """Removes the brokers and workers that have been silent for too long. They may come back."""
        for broker in [broker for broker, heard_at in self.brokers.items() if now - heard_at > BROKER_TIMEOUT]:
            self.notices.append(f"Lost the broker at {broker.front}")
            del self.brokers[broker]
            self.changed = True
        timeout = self._settings.worker_timeout
        for worker in [worker for worker in self.workers.values() if now - worker.heard_at > timeout]:
            if not worker.refusal:
                on_loss(worker, f"has been silent for {timeout:g} s (--worker-timeout)", now)
            if worker.is_gateway and not worker.refusal:
                self._set_aside(worker)
            else:
                self._remove(worker)

    def _set_aside(self, gateway: WorkerState) -> None:
        """Nobody else takes its lease. If it was only paused, its messages go on from the last that arrived."""
        self._silent_gateways[gateway.identity.name] = self.workers.pop(gateway.identity.name)
        if len(self._silent_gateways) > MAX_SILENT_GATEWAYS:
            del self._silent_gateways[next(iter(self._silent_gateways))]

    def report_loss(self, worker: WorkerState, what_happened: str) -> None:
        if worker.is_gateway:
            outcome = "it was a gateway, so its clients send their steps again, unless they speak protocol 1 or RLlink"
        else:
            outcome = f"its {len(worker.tokens) * self._spec.instance_size} envs are rebuilt"
        self.notices.append(Event("died", f"Worker {worker.label} {what_happened}; {outcome}", warning=True))

    def _remove(self, worker: WorkerState) -> None:
        self._leases.release_all(worker)
        del self.workers[worker.identity.name]
        self.has_lost_own_worker |= worker.local


def _title(worker: WorkerState) -> str:
    return f"{'Gateway' if worker.is_gateway else 'Worker'} {worker.label}"


def _other_wrappers(ours: tuple[str, ...], theirs: tuple[str, ...]) -> str:
    if not theirs:
        return f"the run's env has wrappers, and a worker imports only what it is told. Add: {wrapper_flags(ours)}"
    fix = f"Start it with exactly these, in this order: {wrapper_flags(ours)}" if ours else "Leave that out"
    return f"it has {wrapper_flags(theirs):.500}, and the run has {'other' if ours else 'no'} wrappers. {fix}"


def _lacks_engine(worker: WorkerState) -> str:
    has = "has another version of the" if worker.identity.kernels else "is too old, or was installed without its"
    return (
        f"the run uses the native engine, and this worker's rollmq {has} compiled kernels. Install the learner's "
        "release there with a C compiler at hand, or start the run with --engine torch"
    )
