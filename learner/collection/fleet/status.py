"""The state of the fleet in words and figures, for a caller that waits and for `rollmq status`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import asdict, astuple

from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet.membership import ONE_COPY_ADVICE
from rollmq.learner.collection.fleet.profiler import bottleneck
from rollmq.learner.collection.fleet.worker_state import WorkerState
from rollmq.schemas.wire.messages import LOADING, Restore, furthest_to_go


class Waiting(NamedTuple):
    what: str
    stuck: bool = False  # nothing will change unless the user acts; otherwise --step-timeout bounds the wait


def waiting(coordinator: Coordinator, commands: Mapping[str, str], now: float) -> Waiting:
    """What the next batch waits for. `commands` has the command that would start a "worker" and a "broker"."""
    workers = [worker for worker in coordinator.membership.workers.values() if not worker.refusal]
    if coordinator.leases.free:
        return _for_a_lease_holder(coordinator, workers, commands, now)
    direct = coordinator.spec.stepped and all(worker.local for worker in workers)
    if not (coordinator.membership.brokers or direct):
        return Waiting(f"a broker. Start one with: {commands['broker']}", True)
    return _for_a_worker(coordinator, workers, now) or _for_steps(coordinator, now)


def _for_a_lease_holder(
    coordinator: Coordinator, workers: list[WorkerState], commands: Mapping[str, str], now: float
) -> Waiting:
    spec, membership = coordinator.spec, coordinator.membership
    free, failing = coordinator.leases.free, coordinator.failures.failing
    if failing and (membership.local_workers_missing or (workers and free <= set(failing))):
        return Waiting(f"the env of slot {failing[0]}, which failed, to be tried again", True)
    if membership.local_workers_missing and membership.has_lost_own_worker:
        return Waiting("a new worker to start, in place of one that died", True)
    if membership.local_workers_missing:
        return Waiting("this run's own workers to start and import the env", True)
    has_room = any(one.identity.max_slots is None for one in membership.able_to_lease().values())
    if has_room and not (failing or membership.expects_more(now)):
        return Waiting("the slots to be handed to the workers")
    lacking = f"{len(free) * spec.instance_size} of {spec.slots // spec.ranks} slots have none"
    if workers and not membership.expects_more(now) and all(one.identity.max_slots is not None for one in workers):
        lacking += ", and all workers are at their --max-slots"
    return Waiting(f"a worker: {lacking}. Add one with: {commands['worker']}", True)


def _for_a_worker(coordinator: Coordinator, workers: list[WorkerState], now: float) -> Waiting | None:
    for worker in workers:
        if worker.missing_since is not None and now - worker.missing_since > 2:
            fronts = ", ".join(broker.front for broker in coordinator.membership.brokers)
            lost = "an answer from worker {}" if coordinator.spec.stepped else "fragments that worker {} has sent"
            what = f"{lost.format(worker.label)}. Can it, and this machine, reach {fronts or 'each other'}?"
            return Waiting(what, True)
    for worker in workers:
        if worker.tokens and (silence := now - worker.heard_at) > max(coordinator.settings.worker_timeout / 3, 1):
            return Waiting(f"worker {worker.label}, which has been silent for {silence:.0f} s")
    if restoring := _for_a_restore(workers):
        return restoring
    if calls := [(worker.busy, worker) for worker in workers if worker.busy and worker.busy.seconds > 0.5]:
        busy, worker = max(calls, key=lambda call: call[0].seconds)
        if busy.slot == LOADING:
            return Waiting(f"worker {worker.label}, which is loading the policy ({busy.seconds:.0f} s so far)")
        what = f"the env of slot {busy.slot} on {worker.identity.host}, which is in {busy.call}"
        what += f" ({busy.seconds:.0f} s so far)"
        if busy.seconds >= 3 and not worker.steps and coordinator.membership.shares_process(worker, busy.slot):
            what += f". {ONE_COPY_ADVICE}"
        return Waiting(what)
    return None


def _for_a_restore(workers: list[WorkerState]) -> Waiting | None:
    if not (restores := _restores(workers)):
        return None
    (slot, step, steps), worker = astuple(restores[0][0]), restores[0][1]
    what = f"worker {worker.label}, which is restoring slot {slot}: step {step:,} of {steps:,}"
    if (others := sum(one.report.restoring for one in workers) - 1) > 0:
        what += f" (and {others:,} more are being restored)"
    if worker.busy and worker.busy.seconds >= 3 and worker.busy.slot != LOADING:
        what += f". The env of slot {worker.busy.slot} is in {worker.busy.call} ({worker.busy.seconds:.0f} s so far)"
    return Waiting(what)


def _restores(workers: Iterable[WorkerState]) -> list[tuple[Restore, WorkerState]]:
    holders = {one: worker for worker in workers for one in worker.report.restores if one.slot in worker.tokens}
    return [(one, holders[one]) for one in furthest_to_go(holders)]


def _for_steps(coordinator: Coordinator, now: float) -> Waiting:
    if names := coordinator.clients.awaited_names():
        return Waiting(f"the step of client {', '.join(map(repr, names[:8]))}, for up to --client-wait")
    if not coordinator.spec.slots:
        if not (gateways := coordinator.membership.gateways):
            return Waiting("this run's gateway to start", True)
        ports = ", ".join(port for gateway in gateways for port in gateway.identity.ports)
        silent = all(now - gateway.stepped_at > 2 for gateway in gateways)
        return Waiting(f"steps from external simulators, at {ports}", silent)
    if not (awaited := sorted(coordinator.order_tracker.awaited)):
        return Waiting("the envs to be built")
    listed = ", ".join(map(str, awaited[:8])) + (f" and {len(awaited) - 8} more" if len(awaited) > 8 else "")
    if any(order.episodes for order in coordinator.order_tracker.orders) and not coordinator.spec.max_episode_steps:
        return Waiting(f"the episodes of slot {listed} to end. If they can go on for ever, give --max-episode-steps")
    return Waiting(f"the steps of slot {listed}")


def fleet_status(coordinator: Coordinator) -> dict[str, Any]:
    spec, membership = coordinator.spec, coordinator.membership
    workers = [one for _, one in sorted(membership.workers.items()) if not (one.refusal or one.is_gateway)]
    most_envs = max((len(one.tokens) for one in workers), default=0) or len(spec.instances)
    restores = [asdict(one) | {"worker": worker.identity.name} for one, worker in _restores(workers)]
    return {
        "slots": len(spec.instances) * spec.instance_size,
        "slots_without_worker": len(coordinator.leases.free) * spec.instance_size,
        "steps": coordinator.order_tracker.steps,
        "brokers": sorted(broker.front for broker in membership.brokers),
        "workers": [_figures(one) | {"slots": len(one.tokens) * spec.instance_size} for one in workers],
        "gateways": [_figures(one) | {"ports": one.identity.ports} for one in membership.gateways],
        "restoring": sum(one.report.restoring for one in workers),
        "restores": restores,
        **coordinator.clients.status(),
    } | bottleneck({} if restores else coordinator.profiler.shares(), most_envs)  # no advice would shorten a replay


def _figures(worker: WorkerState) -> dict[str, Any]:
    identity = {key: getattr(worker.identity, key) for key in ("name", "host", "pid", "restarts")}
    rate, report = round(worker.steps_per_second, 1), worker.report
    reported = {"version": report.version, "memory_bytes": report.memory.now, "restoring": report.restoring}
    return identity | reported | {"steps": worker.steps, "steps_per_second": rate}
