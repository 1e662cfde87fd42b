"""What the learner does when an env fails or a worker dies: try again, start a new episode, or stop the run."""

from rollmq.learner.collection.fleet.leases import LeaseTable
from rollmq.learner.collection.fleet.membership import ONE_COPY_ADVICE, Membership
from rollmq.learner.collection.fleet.retry_policy import FailureStreak, record_failure
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.collection.order_tracker import OrderTracker
from rollmq.schemas.errors import EnvError, Error
from rollmq.schemas.wire.messages import Death, Failure


class FailureHandler:
    def __init__(self, membership: Membership, leases: LeaseTable, order_tracker: OrderTracker) -> None:
        self._membership, self._leases, self._order_tracker = membership, leases, order_tracker
        self.error: Error | None = None  # set when the run must stop
        self._streaks: dict[int, FailureStreak] = {}  # by slot
        self._deaths_without_progress = 0

    def reset(self) -> None:
        self.error, self._deaths_without_progress = None, 0
        self._streaks.clear()

    def note_progress(self) -> None:
        self._deaths_without_progress = 0

    def may_retry(self, slot: int, now: float) -> bool:
        return slot not in self._streaks or self._streaks[slot].wait_until <= now

    @property
    def failing(self) -> list[int]:
        """The instances that have delivered nothing since their env failed."""
        return sorted(slot for slot, streak in self._streaks.items() if streak.delivered == self._delivered(slot))

    def worker_died(self, death: Death, now: float) -> None:
        workers = self._membership.workers
        if worker := workers.get(death.worker):
            if death.slot in worker.tokens:
                failure = Failure(death.slot, 0, self._delivered(death.slot), "crashed", death.summary, death.traceback)
                self.env_failed(worker, failure, now)
            else:
                self._membership.report_loss(worker, death.summary)
            self._deaths_without_progress += bool(worker.tokens)
            if self._deaths_without_progress > 10 + 2 * len(workers) and not self.error:
                message = f"Workers keep dying before they deliver a step. The last, {worker.label}, {death.summary}"
                self.error = EnvError(message, death.slot, worker.identity.host, death.traceback)
        self._membership.mark_gone(death.worker, now, died=True)

    def env_failed(self, worker: WorkerState, failure: Failure, now: float) -> None:
        slot, notices = failure.slot, self._membership.notices
        streak = record_failure(self._streaks.get(slot, FailureStreak()), failure, self._delivered(slot), now)
        self._streaks[slot] = streak
        self._leases.release(slot)
        what, task = self._describe(worker, failure)
        if streak.verdict == "stop" and self._machine_is_at_fault(worker):
            del self._streaks[slot]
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
            self.error = self.error or EnvError(what + tries, slot, worker.identity.host, failure.traceback, task)
        elif streak.verdict == "new episode":
            self._order_tracker.give_up_episode(slot, f"its env failed {streak.count} times in a row")
            notices.append(f"{what}. It starts a new episode")
        else:
            notices.append(f"{what}. It is built again")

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
