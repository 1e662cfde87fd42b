"""Joins the dispatcher to the coordinator, whose leases and failure policy ask it how far each env has come."""

from rollmq.learner.collection.fleet.membership import Membership
from rollmq.learner.collection.order_tracker import OrderTracker
from rollmq.learner.collection.snapshot import initial_snapshot
from rollmq.learner.stepping.dispatcher import Dispatcher, Route
from rollmq.schemas.wire.orders import Lease, Position
from rollmq.schemas.wire.run_spec import RunSpec


class StepTracker(OrderTracker):
    """It has no orders. A lease carries no log, because the dispatcher sends that to the holder with its next call."""

    def __init__(self, spec: RunSpec, incarnation: str) -> None:
        super().__init__(spec, initial_snapshot(spec), replay=not spec.no_replay)
        self.dispatcher = Dispatcher(spec, incarnation)
        self._answered: dict[str, int] = {}

    @property
    def awaited(self) -> set[int]:
        return self.dispatcher.awaited

    @property
    def steps(self) -> int:
        return sum(log.steps for log in self.dispatcher.logs)

    def delivered(self, slot: int) -> int:
        return self.dispatcher.logs[slot].steps

    def lease(self, slot: int, token: int) -> Lease:
        return Lease(slot, token, Position(self.delivered(slot)))

    def give_up_episode(self, slot: int, reason: str) -> None:
        self.dispatcher.given_up[slot] = reason

    def steps_to_restore(self, slot: int, replayable: bool) -> int | None:
        risk = self.dispatcher.risk_of_restoring(slot, replayable)  # none is taken for the sake of balance
        return None if risk else self.dispatcher.logs[slot].replayed_steps

    def note_answers(self, membership: Membership, now: float) -> bool:
        """An answer shows that a worker lives, even without Redis. True if steps have been made."""
        dispatcher, overdue, stepped = self.dispatcher, self.dispatcher.overdue, False
        answered = dict.copy(dispatcher.answered)
        for name, worker in membership.workers.items():
            if answered.get(name) != self._answered.get(name):
                worker.heard_at = now
            stepped |= worker.steps != dispatcher.steps[name]
            worker.steps = dispatcher.steps[name]
            worker.note_unanswered(name in overdue and not (worker.busy or worker.report.answering), now)
            for cause in worker.report.inexact_causes if worker.admitted else ():
                membership.exactness.note(f"{cause:.600}")
        self.advances += stepped
        self._answered, dispatcher.doubted = answered, bool(membership.exactness.causes)
        return stepped

    def give_routes(self, membership: Membership) -> None:
        self.dispatcher.routes = {
            slot: Route(name, token, worker.report.replayable)
            for name, worker in membership.workers.items()
            for slot, token in worker.tokens.items()
            if worker.admitted and token in worker.build_seconds
        }
