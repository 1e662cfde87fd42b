"""What the learner knows of one worker."""

import math
from collections import deque
from dataclasses import dataclass, field

from rollmq.learner.recovery.leaks import Growth
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.wire.messages import Busy, Identity, Report
from rollmq.schemas.wire.orders import Lease

RESEND_SECONDS = 0.5
MAX_RESEND_SECONDS = 60.0  # long, so that a large message can cross a slow link


@dataclass
class WorkerState:
    identity: Identity
    report: Report  # its last
    heard_at: float
    local: bool  # it runs envs, and this learner started it
    max_instances: float
    admitted: bool = False  # its spaces and its code are the run's
    fingerprint: Fingerprint | None = None  # as it was last checked
    refusal: str = ""
    busy: Busy | None = None  # what its supervisor last said while it was inside an env
    growth: Growth = field(default_factory=Growth)  # of its memory

    # Its leases.
    tokens: dict[int, int] = field(default_factory=dict)  # by slot
    unconfirmed: dict[int, Lease] = field(default_factory=dict)  # by slot
    build_seconds: dict[int, float] = field(default_factory=dict)  # by token

    # Its assignment.
    needs_assignment: bool = True
    revision: int = 0
    assigned_at: float = 0.0
    credit: int = 0  # the steps of a stream that it may still send
    evaluates: bool = False  # it is asked to run a second process, for the run's evaluation

    # Its data messages.
    received: int = 0
    unacknowledged_bytes: int = 0
    unanswered: bool = False  # a request is, although the worker is not at work
    missing_since: float | None = None
    resends: int = 0
    resend_at: float = math.inf
    resend_delay: float = RESEND_SECONDS

    steps: int = 0
    stepped_at: float = -math.inf
    step_counts: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=11))  # one each second

    @property
    def label(self) -> str:
        return f"{self.identity.name} (host {self.identity.host}, pid {self.identity.pid})"

    @property
    def is_gateway(self) -> bool:
        return bool(self.identity.ports)

    @property
    def steps_per_second(self) -> float:
        """Over about the last ten seconds."""
        (start, first), (stop, last) = self.step_counts[0], self.step_counts[-1]
        return (last - first) / (stop - start) if stop > start else 0.0

    def holds(self, slot: int, token: int) -> bool:
        """The fence: whatever comes with an older token is ignored."""
        return self.tokens.get(slot) == token

    def note_report(self, report: Report, now: float) -> None:
        self.heard_at, self.report, self.busy = now, report, None
        if not self.step_counts or now - self.step_counts[-1][0] >= 1:
            self.step_counts.append((now, self.steps))
        if report.acknowledged > self.received:  # by this learner, before it took the worker for dead
            self.note_arrival(report.acknowledged, now)
        self._note_gap(now)
        self.build_seconds |= {token: report.ready[token] for token in self.tokens.values() if token in report.ready}
        # Tokens and revisions come from one counter, so any later revision has had the lease.
        self.unconfirmed = {slot: lease for slot, lease in self.unconfirmed.items() if report.revision <= lease.token}
        missed_assignment = report.revision < self.revision and now - self.assigned_at > 0.3
        self.needs_assignment |= missed_assignment or report.acknowledged < self.received

    def note_arrival(self, number: int, now: float) -> None:
        self.received, self.missing_since, self.resend_delay = number, None, RESEND_SECONDS
        self._note_gap(now)

    def note_unanswered(self, unanswered: bool, now: float) -> None:
        if unanswered != self.unanswered:
            self.unanswered = unanswered
            self.note_arrival(self.received, now)

    def _note_gap(self, now: float) -> None:
        """The learner asks for resends, and no timer in the worker does, so a stalled learner is never flooded."""
        if self.report.sent <= self.received and not self.unanswered:
            self.missing_since, self.resend_at = None, math.inf
        elif self.missing_since is None:
            self.missing_since, self.resend_at = now, now + self.resend_delay

    def ask_for_resend(self, mark: int, now: float) -> None:
        self.resend_delay = min(2 * self.resend_delay, MAX_RESEND_SECONDS)
        self.resends, self.resend_at, self.needs_assignment = mark, now + self.resend_delay, True

    def hasten_resend(self, now: float) -> None:
        """A new broker has come, through which missing messages may arrive."""
        self.resend_delay, self.resend_at = RESEND_SECONDS, min(self.resend_at, now + RESEND_SECONDS)
