"""What the learner knows of one worker."""

import math
from collections import deque
from dataclasses import dataclass, field

from rollmq.schemas.messages import Busy, Identity, Lease, Report

RESEND_SECONDS = 0.5
MAX_RESEND_SECONDS = 60.0  # long, so that a large parcel can cross a slow link


@dataclass
class Member:
    identity: Identity
    heard: float
    report: Report
    tokens: dict[int, int] = field(default_factory=dict)
    unconfirmed: dict[int, tuple[Lease, int]] = field(default_factory=dict)  # each with the revision before it
    built: dict[int, float] = field(default_factory=dict)
    admitted: bool = False
    refusal: str = ""
    steps: int = 0
    stepped: float = -math.inf
    credit: int = 0  # the steps of a stream that it may still send
    busy: Busy | None = None
    counts: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=11))  # of its steps, each second

    stale: bool = True  # it needs a new plan
    revision: int = 0
    planned: float = 0.0

    received: int = 0
    unacknowledged_bytes: int = 0
    missing_since: float | None = None
    resends: int = 0
    resend_at: float = math.inf
    patience: float = RESEND_SECONDS

    @property
    def label(self) -> str:
        return f"{self.identity.name} (host {self.identity.host}, pid {self.identity.pid})"

    @property
    def rate(self) -> float:
        """Steps per second, over about ten."""
        (start, first), (stop, last) = self.counts[0], self.counts[-1]
        return (last - first) / (stop - start) if stop > start else 0.0

    def note_steps(self, now: float) -> None:
        if not self.counts or now - self.counts[-1][0] >= 1:
            self.counts.append((now, self.steps))

    def note_arrival(self, number: int, now: float) -> None:
        self.received, self.missing_since, self.patience = number, None, RESEND_SECONDS
        self.note_gap(now)

    def note_gap(self, now: float) -> None:
        """The learner asks for resends, not a timer in the worker, so a stalled learner is never flooded."""
        if self.report.sent <= self.received:
            self.missing_since, self.resend_at = None, math.inf
        elif self.missing_since is None:
            self.missing_since, self.resend_at = now, now + self.patience

    def ask_again(self, mark: int, now: float) -> None:
        self.patience = min(2 * self.patience, MAX_RESEND_SECONDS)
        self.resends, self.resend_at, self.stale = mark, now + self.patience, True
