"""Which worker holds the lease on which instance."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from rollmq.learner.collection.fleet import placement
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.learner.collection.order_tracker import OrderTracker
from rollmq.schemas.wire.orders import SLOT_BLOCK, Lease, Position
from rollmq.schemas.wire.run_spec import RunSpec

MOVE_SECONDS = 2.0  # an instance that takes longer to restore is not moved for the sake of balance


class LeaseTable:
    def __init__(self, spec: RunSpec, order_tracker: OrderTracker, tokens: Iterator[int]) -> None:
        self._order_tracker, self._tokens = order_tracker, tokens
        self.free = set(spec.instances)
        self.any_granted = False
        self.journal_until: dict[int, int] = {}  # by slot, for its next leases
        self._holders: dict[int, WorkerState] = {}
        self._blocks = itertools.count(SLOT_BLOCK, SLOT_BLOCK)  # none is given twice, or two episodes could look as one

    def grant(self, slot: int, worker: WorkerState) -> None:
        self.release(slot)
        self.free.remove(slot)
        lease = self._order_tracker.lease(slot, next(self._tokens))
        if until := self.journal_until.get(slot):
            lease = replace(lease, journal_until=until)
        self._give(lease, worker)
        self._holders[slot], self.any_granted = worker, True

    def grant_block(self, gateway: WorkerState) -> None:
        """A gateway is leased no instance, but a block of slot numbers for its clients' episodes."""
        self._give(Lease(next(self._blocks), next(self._tokens), Position()), gateway)

    @staticmethod
    def _give(lease: Lease, worker: WorkerState) -> None:
        worker.tokens[lease.slot], worker.unconfirmed[lease.slot] = lease.token, lease
        worker.needs_assignment = True

    def renew_all(self) -> None:
        """After a rewind, which makes void all that the holders have done since."""
        for slot, worker in list(self._holders.items()):
            self.grant(slot, worker)

    def release(self, slot: int) -> None:
        if worker := self._holders.pop(slot, None):
            worker.build_seconds.pop(worker.tokens.pop(slot), None)
            worker.unconfirmed.pop(slot, None)
            worker.needs_assignment = True
        self.free.add(slot)

    def release_all(self, worker: WorkerState) -> None:
        for slot in worker.tokens.keys() & self._holders.keys():
            self.release(slot)
        worker.tokens, worker.unconfirmed = {}, {}

    def place(self, slots: Sequence[int], workers: Mapping[str, WorkerState]) -> None:
        """Grants these free instances to the workers that have the fewest."""
        for slot, name in placement.place(slots, *_loads_and_limits(workers)).items():
            self.grant(slot, workers[name])

    def rebalance(self, workers: Mapping[str, WorkerState]) -> None:
        moves = placement.rebalance(*_loads_and_limits(workers), lambda name: self._movable(workers[name]))
        for slot, name in moves.items():
            self.grant(slot, workers[name])

    def _movable(self, worker: WorkerState) -> list[int]:
        """The instances that are not built yet, and those that rest and can be restored exactly and soon."""
        seconds = {}
        for slot, token in worker.tokens.items():
            if token not in worker.build_seconds:
                seconds[slot] = 0.0
            elif (steps := self._order_tracker.steps_to_restore(slot, worker.report.replayable)) is not None:
                seconds[slot] = worker.build_seconds[token] + steps * worker.report.step_seconds
        cheap = [slot for slot in seconds if seconds[slot] < MOVE_SECONDS]
        return sorted(cheap, key=lambda slot: (seconds[slot] == 0, slot))


def _loads_and_limits(workers: Mapping[str, WorkerState]) -> tuple[dict[str, int], dict[str, float]]:
    loads = {name: len(worker.tokens) for name, worker in workers.items()}
    return loads, {name: worker.max_instances for name, worker in workers.items()}
