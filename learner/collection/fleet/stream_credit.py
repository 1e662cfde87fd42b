"""How many steps each worker of a stream may make, so that workers slow down before rows go stale."""

import math
from collections.abc import Collection

from rollmq.learner.collection.fleet.worker_state import WorkerState

MAX_AHEAD_BYTES = 256 << 20
MAX_EXTERNAL_STEPS = 1 << 16


def credit_workers(workers: Collection[WorkerState], batch: int, missing: int, spare: int) -> None:
    """`missing` steps are awaited, and `spare` more are welcome. No worker holds more than its part of a batch."""
    instances = sum(len(worker.tokens) for worker in workers)
    room = missing + spare - sum(worker.credit for worker in workers if worker.tokens)
    for worker in workers:
        if worker.tokens:
            part = math.ceil(batch * len(worker.tokens) / instances)
            # Credit that a slow worker sits on must not hold up the batch.
            credit = min(part, max(worker.credit + room, missing))
            if credit > worker.credit:
                worker.credit, worker.needs_assignment, room = credit, True, room - (credit - worker.credit)


def credit_gateways(gateways: Collection[WorkerState], missing: int, room: int, has_news: bool) -> None:
    """Rows are taken while there is `room`: returns need them all."""
    for worker in gateways:
        credit = max(missing, room // len(gateways))
        if worker.credit != credit or has_news:
            worker.credit, worker.needs_assignment = credit, True
