"""Which workers evaluate. Each does so in a second process, whose envs count toward the worker's --max-slots."""

import math

from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet.worker_state import WorkerState


def provide_workers(training: Coordinator, evaluation: Coordinator, now: float) -> None:
    """Gives the evaluation the training's brokers and spaces, and asks for as many processes as it needs."""
    for broker in training.membership.brokers:
        evaluation.membership.hear_broker(broker, now)
    if training.membership.spaces and not evaluation.membership.spaces:
        evaluation.membership.set_spaces(training.membership.spaces)

    workers = {one.identity.pair: one for one in training.membership.able_to_lease().values() if one.identity.pair}
    evaluators = {one.identity.pair: one for one in evaluation.membership.workers.values()}
    size = training.spec.instance_size
    for pair, evaluator in evaluators.items():
        room = _room(workers.get(pair), _limit(evaluator, size)) if training.membership.spaces else 0
        evaluation.membership.unbalanced |= room != evaluator.max_instances
        evaluator.max_instances = room
    for pair, worker in workers.items():
        worker.max_instances = _room(evaluators.get(pair), _limit(worker, size))
    if training.leases.free:  # those come first
        return

    if not workers and training.membership.workers:
        evaluation.notices.append("These workers' rollmq is too old to evaluate. Upgrade it")
    room_of = {pair: _room(worker, _limit(worker, size)) for pair, worker in workers.items()}
    room_of |= {pair: 0 if one.refusal else one.max_instances for pair, one in evaluators.items()}
    chosen = {pair for pair, worker in workers.items() if worker.evaluates} | evaluators.keys()
    missing = len(evaluation.spec.instances) - sum(room_of[pair] >= 1 for pair in chosen)
    others = [pair for pair in workers if pair not in chosen and room_of[pair] >= 1]
    for pair in sorted(others, key=lambda pair: (not workers[pair].local, pair))[: max(missing, 0)]:
        workers[pair].evaluates = workers[pair].needs_assignment = True


def _limit(worker: WorkerState, instance_size: int) -> float:
    return math.inf if worker.identity.max_slots is None else worker.identity.max_slots // instance_size


def _room(other: WorkerState | None, limit: float) -> float:
    """How many instances one process of a pair may have, beside those of the other."""
    return limit - len(other.tokens) if other else limit
