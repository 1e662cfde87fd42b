"""The coordinator's state in words and figures, for those who wait and for `rollmq status`."""

from typing import Any, NamedTuple

from rollmq.learner.coordinator import Coordinator
from rollmq.learner.gauge import verdict
from rollmq.learner.member import Member


class Waiting(NamedTuple):
    what: str
    stuck: bool = False  # nothing will change unless the user acts; otherwise --step-timeout bounds the wait


def waiting(coordinator: Coordinator, hints: dict[str, str], now: float) -> Waiting:
    spec, members = coordinator.spec, [member for member in coordinator.members.values() if not member.refusal]
    local = sum(member.identity.parent == coordinator.incarnation and not member.identity.ports for member in members)
    restarting, failing = local < coordinator.rules.local_workers, coordinator.failing
    if failing and coordinator.free and (restarting or (members and coordinator.free <= set(failing))):
        return Waiting(f"the env of slot {failing[0]}, which failed, to be tried again", True)
    if coordinator.free and restarting:
        return Waiting("this run's own workers to start and import the env", True)
    if coordinator.free:
        count = len(coordinator.free) * spec.instance_size
        full = members and not coordinator.holding and all(member.identity.max_slots is not None for member in members)
        why = ", and all workers are at their --max-slots" if full else ""
        return Waiting(
            f"a worker: {count} of {spec.slots // spec.ranks} slots have none{why}. Add one with: {hints['worker']}",
            True,
        )
    if not coordinator.brokers:
        return Waiting(f"a broker. Start one with: {hints['broker']}", True)
    for member in members:
        if member.missing_since is not None and now - member.missing_since > 2:
            fronts = ", ".join(broker.front for broker in coordinator.brokers)
            what = f"fragments that worker {member.label} has sent. Can it, and this machine, reach {fronts}?"
            return Waiting(what, True)
    for member in members:
        if member.tokens and (silence := now - member.heard) > max(coordinator.rules.worker_timeout / 3, 1):
            return Waiting(f"worker {member.label}, which has been silent for {silence:.0f} s")
    if slow := max((member for member in members if member.busy), key=lambda m: m.busy.seconds, default=None):  # type: ignore[union-attr]
        assert slow.busy
        where = f"slot {slow.busy.slot} on {slow.identity.host}"
        return Waiting(f"the env of {where}, which is in {slow.busy.call} ({slow.busy.seconds:.0f} s so far)")
    if not spec.slots:
        if not (gateways := coordinator.gateways):
            return Waiting("this run's gateway to start", True)
        ports = ", ".join(port for member in gateways for port in member.identity.ports)
        return Waiting(f"steps from outside simulators, at {ports}", all(now - one.stepped > 2 for one in gateways))
    awaited = sorted(coordinator.ledger.awaited)
    if not awaited:
        return Waiting("the envs to be built")
    listed = ", ".join(map(str, awaited[:8])) + (f" and {len(awaited) - 8} more" if len(awaited) > 8 else "")
    return Waiting(f"the steps of slot {listed}")


def status(coordinator: Coordinator) -> dict[str, Any]:
    spec, members = coordinator.spec, [member for _, member in sorted(coordinator.members.items())]
    workers = [member for member in members if not member.refusal and not member.identity.ports]
    return {
        "slots": len(spec.instances) * spec.instance_size,
        "slots_without_worker": len(coordinator.free) * spec.instance_size,
        "steps": coordinator.ledger.border.steps(spec),
        "brokers": sorted(broker.front for broker in coordinator.brokers),
        "workers": [_figures(member) | {"slots": len(member.tokens) * spec.instance_size} for member in workers],
        "gateways": [_figures(member) | {"ports": member.identity.ports} for member in coordinator.gateways],
    } | verdict(coordinator.gauge.shares())


def _figures(member: Member) -> dict[str, Any]:
    who = {key: getattr(member.identity, key) for key in ("name", "host", "pid", "restarts")}
    return who | {"version": member.report.version, "steps": member.steps, "steps_per_second": round(member.rate, 1)}
