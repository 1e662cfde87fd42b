"""What the learner does when an env fails or a worker dies: try again, start a new episode, or stop the run."""

import sys

from rollmq.learner.collection.fleet.leases import LeaseTable
from rollmq.learner.collection.fleet.membership import ONE_COPY_ADVICE, Membership
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.collection.order_tracker import OrderTracker
from rollmq.learner.events.event import Event
from rollmq.learner.recovery import leaks
from rollmq.learner.recovery.crashes import Crashes
from rollmq.learner.recovery.restore_events import RestoreEvents
from rollmq.learner.recovery.retry_policy import FailureStreak, LossStreak, lacked_memory, record_failure, record_loss
from rollmq.schemas.errors import EnvError, Error
from rollmq.schemas.fingerprint import listed
from rollmq.schemas.wire.messages import Death, Failure
from rollmq.schemas.wire.run_spec import RunSpec

JOURNAL_STEPS = 20_000  # beyond those delivered, within which a retry comes to the same crash


class FailureHandler:
    def __init__(self, spec: RunSpec, membership: Membership, leases: LeaseTable, order_tracker: OrderTracker) -> None:
        self._spec = spec
        self._membership, self._leases, self._order_tracker = membership, leases, order_tracker
        self.error: Error | None = None  # set when the run must stop
        self._streaks: dict[int, FailureStreak] = {}  # by slot
        self._losses: dict[int, LossStreak] = {}
        self._deaths_without_progress = 0
        self._named_growth = 0
        self.crashes = Crashes(spec, membership, order_tracker)
        self._restore_events = RestoreEvents(self._delivered)
        self._resumed_slots = [slot for slot in spec.instances if self._delivered(slot) and self._would_replay(slot)]

    def reset(self) -> None:
        self.error, self._deaths_without_progress = None, 0
        self._streaks.clear()
        self._losses.clear()

    def note_progress(self) -> None:
        self._deaths_without_progress = 0

    def may_retry(self, slot: int, now: float) -> bool:
        return slot not in self._streaks or self._streaks[slot].wait_until <= now

    @property
    def failing(self) -> list[int]:
        """The instances that have delivered nothing since their env failed."""
        return sorted(slot for slot, streak in self._streaks.items() if streak.delivered == self._delivered(slot))

    def watch_memory(self, worker: WorkerState) -> None:
        """A leak is named once for the whole fleet, and again whenever it has doubled."""
        growth = worker.growth
        leaks_on = growth.note(worker.report.memory, worker.steps + worker.report.replayed_steps)
        if leaks_on and not worker.is_gateway and growth.level - growth.base >= 2 * self._named_growth:
            self._named_growth = growth.level - growth.base
            what = f"The memory of worker {worker.label} has grown {growth}"
            self._membership.notices.append(f"{what}. {leaks.advice(self._spec)}")

    def tell_of_restores(self, now: float) -> None:
        if self._resumed_slots:
            self._restore_events.note_resume(self._membership.learner.incarnation, self._resumed_slots, now)
            self._resumed_slots = []
        self._membership.notices.extend(self._restore_events.news(self._membership.workers, now))

    def _follow_restore(self, worker: WorkerState, now: float) -> None:
        slots = () if worker.is_gateway else worker.tokens
        in_use = [slot for slot in slots if self._delivered(slot) or self._order_tracker.owes(slot)]
        self._restore_events.note_loss(worker, in_use, now)

    def worker_lost(self, worker: WorkerState, what_happened: str, now: float, last_memory: int = 0) -> None:
        """For a death or a silence for which no env is to blame. It may still be a replay that kills each holder."""
        growth = "" if worker.is_gateway else leaks.growth_before_death(worker.report.memory, last_memory)
        self._membership.report_loss(worker, f"{what_happened} after its {growth}" if growth else what_happened)
        self._follow_restore(worker, now)
        self._count_loss(worker, growth)

    def _count_loss(self, worker: WorkerState, growth: str) -> None:
        if not worker.admitted or worker.is_gateway:
            return
        tracker, given_up, awaited = self._order_tracker, [], self._order_tracker.awaited
        for slot in [slot for slot in worker.tokens if slot in awaited or tracker.owes(slot)]:
            before = self._losses.get(slot, LossStreak())
            streak = self._losses[slot] = record_loss(before, bool(growth), self._delivered(slot))
            if streak.gives_up and self._would_replay(slot):
                cause = "ran out of memory" if streak.after_growth else "were lost"
                tracker.give_up_episode(slot, f"the workers that restored it {cause}, one after another")
                given_up.append(slot)
        if given_up:
            what = f"Gave up restoring slot {listed([str(slot) for slot in sorted(given_up)])}"
            for_memory = any(self._losses[slot].after_growth for slot in given_up)
            why = "run out of memory" if for_memory else "are lost"
            hint = f". {leaks.advice(self._spec)}" if for_memory else ""
            self._membership.notices.append(f"{what}, whose workers {why} again and again. New episodes start{hint}")

    def _would_replay(self, slot: int) -> bool:
        if self._spec.stepped:  # whose leases carry no log
            return bool(self._delivered(slot)) and not self._spec.no_replay
        return bool(self._order_tracker.lease(slot, 0).log)

    def worker_died(self, death: Death, now: float) -> None:
        workers = self._membership.workers
        if worker := workers.get(death.worker):
            growth = leaks.growth_before_death(worker.report.memory, death.memory)
            if death.slot in worker.tokens:
                self._follow_restore(worker, now)
                self._ask_for_journal(worker, death.slot)
                step = self._delivered(death.slot)
                failure = Failure(
                    death.slot, 0, step, "crashed", death.summary, death.traceback, trace=death.trace, call=death.call
                )
                self.env_failed(worker, failure, now, death.memory)
                if growth:  # the env that was refused memory need not be the one that took it
                    self._count_loss(worker, growth)
            else:
                self.worker_lost(worker, death.summary, now, death.memory)
            self._deaths_without_progress += bool(worker.tokens)
            if self._deaths_without_progress > 10 + 2 * len(workers) and not self.error:
                message = f"Workers keep dying before they deliver a step. The last, {worker.label}, {death.summary}"
                message += self._about_memory(growth)
                self.error = EnvError(message, death.slot, worker.identity.host, death.traceback)
        self._membership.mark_gone(death.worker, now, died=True)

    def _ask_for_journal(self, worker: WorkerState, slot: int) -> None:
        """The last calls have died with the worker. If the crash comes again, its file will have them."""
        spec = self._spec
        if spec.no_replay or not worker.report.replayable or self._order_tracker.stream:
            # Those steps are not made again, so the next crash may come in any env and at any time.
            self._leases.journal_until = dict.fromkeys(spec.instances, sys.maxsize)
        else:
            self._leases.journal_until[slot] = self._delivered(slot) + JOURNAL_STEPS

    def env_failed(self, worker: WorkerState, failure: Failure, now: float, last_memory: int = 0) -> None:
        slot, notices = failure.slot, self._membership.notices
        streak = record_failure(self._streaks.get(slot, FailureStreak()), failure, self._delivered(slot), now)
        self._streaks[slot] = streak
        self._leases.release(slot)
        what, task = self._describe(worker, failure)
        growth = leaks.growth_before_death(worker.report.memory, last_memory) if failure.kind == "crashed" else ""
        hints = f". {leaks.advice(self._spec)}" if lacked_memory(failure) else self._about_memory(growth)
        to_repeat, command = (
            ("", "") if self.error else self.crashes.keep(worker, failure, streak.verdict == "stop", now)
        )
        hints += to_repeat
        if streak.verdict == "stop" and self._machine_is_at_fault(worker):
            del self._streaks[slot]
            notices.append(Event("crash", what + hints, warning=bool(command), command=command))
            env_id = self._membership.learner.env_id
            ours = f"the run's is {env_id}" if env_id else "the run's works elsewhere"
            self._membership.refuse(worker, f"its env, where {ours}, {failure.summary}\n{failure.traceback}".rstrip())
        elif streak.verdict == "stop":
            tries = f" (failure {streak.count} in a row)" if streak.count > 1 else ""
            if (
                failure.kind != "invalid"
                and not self._delivered(slot)
                and self._membership.shares_process(worker, slot)
            ):
                tries += f". {ONE_COPY_ADVICE}"
            if not self.error:
                notices.append(Event("crash", what + tries, command=command))
                self.error = EnvError(what + tries + hints, slot, worker.identity.host, failure.traceback, task)
        elif streak.verdict == "new episode":
            self._order_tracker.give_up_episode(slot, f"its env failed {streak.count} times in a row")
            notices.append(Event("crash", f"{what}. It starts a new episode{hints}", warning=True, command=command))
        else:
            notices.append(Event("crash", f"{what}. It is built again{hints}", warning=True, command=command))

    def _about_memory(self, growth: str) -> str:
        return f". The worker's {growth}. {leaks.advice(self._spec)}" if growth else ""

    def _describe(self, worker: WorkerState, failure: Failure) -> tuple[str, int | None]:
        """The failure in words, and the index of the task that the env rejected, if it did."""
        # A supervisor's report has no token, and cannot tell the step.
        when = f"at step {failure.step}" if failure.token else f"after step {failure.step}"
        what = f"The env of slot {failure.slot} on {worker.identity.host}, {when}, {failure.summary}"
        tasks = next((order.tasks for order in self._order_tracker.orders if order.number >= failure.order), ())
        if failure.task is None or failure.task not in range(len(tasks)):
            return what, None
        return f"{what}. It was given entry {failure.task} of the tasks, {tasks[failure.task]!r:.200}", failure.task

    def _machine_is_at_fault(self, worker: WorkerState) -> bool:
        """Whether the env has never worked on this remote worker, and works on another."""
        works_elsewhere = any(other.steps for other in self._membership.workers.values() if other is not worker)
        return works_elsewhere and not worker.steps and not worker.local

    def _delivered(self, slot: int) -> int:
        return self._order_tracker.delivered(slot)
