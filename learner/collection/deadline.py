"""When a wait is given up. It is progress that extends a wait, and not mere activity. No I/O."""

import math
from collections.abc import Hashable

from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.schemas.errors import Timeout
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.wire.messages import LOADING, Busy

MAX_ATTEMPTS = 10  # leases on one slot without a delivery; more than a failing env is given, which has its own error


class Progress:
    """Two counts, which the coordinator raises and a caller's deadline reads."""

    def __init__(self, step_timeout: float) -> None:
        self.advances = 0  # the awaited batch has come nearer
        self.signs_of_work = 0  # an env is at work, and what it does may yet be delivered
        self._step_timeout, self._delivered = step_timeout, 0
        # All since the last delivery:
        self._levels: dict[Hashable, int] = {}
        self._attempts: dict[int, set[int]] = {}  # the tokens under which each slot was worked on
        self._loading_since = math.inf

    def note_deliveries(self, count: int) -> None:
        """`count` changes with each."""
        if count != self._delivered:
            self._delivered, self.advances = count, self.advances + 1
            self._levels, self._attempts, self._loading_since = {}, {}, math.inf

    def note_level(self, what: Hashable, level: int) -> None:
        """Only a new high is an advance, so that doing the same part again and again is none."""
        if level > self._levels.get(what, 0):
            self._levels[what] = level
            self.advances += 1

    def note_busy(self, worker: WorkerState, busy: Busy, now: float) -> None:
        """Each call of an env has --step-timeout. All tries to load a policy share one."""
        if busy.slot == LOADING:
            self._loading_since = min(self._loading_since, now)
            if now - self._loading_since >= self._step_timeout:
                return
        self._note_work(worker)

    def note_report(self, worker: WorkerState) -> None:
        """A replay that keeps dying is given up elsewhere, so each worker's own counts as an advance."""
        name, report = worker.identity.name, worker.report
        self.note_level(("replayed", name), report.replayed_steps)
        if report.uncut_steps > self._levels.get(("made", name), 0):
            self._levels["made", name] = report.uncut_steps
            self._note_work(worker)

    def _note_work(self, worker: WorkerState) -> None:
        if worker.tokens:
            slot, token = next(iter(worker.tokens.items()))
            if len(tokens := self._attempts.setdefault(slot, set())) <= MAX_ATTEMPTS:
                tokens.add(token)
            self.signs_of_work += len(tokens) <= MAX_ATTEMPTS


class Deadline:
    """Of one wait."""

    def __init__(self, settings: SamplingSettings, progress: Progress, now: float) -> None:
        self._settings, self._progress = settings, progress
        self._seen = progress.advances, progress.signs_of_work
        self._checked_at = self._idle_since = now
        self._stuck_seconds = 0.0  # a fault that comes and goes adds up

    def check(self, now: float, what: str, stuck: bool) -> None:
        """`stuck` says that a part of the run is known to be missing."""
        wait, seen = self._settings.wait, (self._progress.advances, self._progress.signs_of_work)
        if seen[0] != self._seen[0]:
            self._stuck_seconds = 0.0
        elif stuck:
            self._stuck_seconds += now - self._checked_at
        if seen != self._seen:
            self._idle_since = now
        self._seen, self._checked_at = seen, now
        if self._stuck_seconds >= wait:
            raise Timeout(f"Gave up after {wait:g} s (--wait) of waiting for {what}")
        # A silent worker is first given its time, after which its envs may go on elsewhere.
        if now - self._idle_since >= (limit := wait + self._settings.worker_timeout):
            raise Timeout(
                f"Gave up after {limit:g} s (--wait and --worker-timeout) without progress, waiting for {what}"
            )
