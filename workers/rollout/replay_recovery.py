"""Brings a fresh env to its lease's position by repeating the logged resets and actions, and checks the result."""

from collections.abc import Sequence

from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire.orders import NOT_DETERMINISTIC
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.rollout.instance import Instance
from rollmq.workers.rollout.instance_set import InstanceSet
from rollmq.workers.rollout.replay_log import checksum_names, restore_carry, update_checksums


def restore(instance: Instance, spec: RunSpec) -> None:
    """Starts a replay if one is needed. Where none is possible, the instance starts new episodes and says why."""
    lease = instance.lease
    if lease.no_log:
        instance.abandon_episodes(lease.no_log)
    elif not lease.position.needs_replay(spec.reseed_steps):
        return
    elif instance.writer.env_spec.replayable:
        instance.start_replay()
    else:
        instance.abandon_episodes(instance.history.inexact_reason or "its env is not replayable")


def logged_actions(instance: Instance) -> list[Arrays] | None:
    """Each policy's actions for the pending timesteps, or None if the log has too few."""
    assert instance.replay
    return instance.replay.take([len(pending) for pending in instance.writer.pending])


def retire_replayed_timesteps(instances: InstanceSet, replaying: Sequence[Instance]) -> None:
    """Their rows were sent the first time, so only their checksums are kept."""
    views, histories = instances.views(replaying), [instance.history for instance in replaying]
    update_checksums(views, [one.seeded_at for one in histories], [one.checksums for one in histories])
    instances.retire_timesteps(views)


def finish_replay(instances: InstanceSet, instance: Instance, difference: str = "") -> None:
    """Ends a replay that has reached its position, or that has already shown a `difference` from the original."""
    assert instance.replay
    if difference := difference or _difference(instances, instance):
        instances.discard_timesteps([instance])
        instance.abandon_episodes(f"{NOT_DETERMINISTIC} (on replay, {difference})")
    else:
        for view, carry in zip(instances.views([instance]), instance.replay.last_segment.carry, strict=True):
            restore_carry(view, carry)
    instance.end_replay()


def _difference(instances: InstanceSet, instance: Instance) -> str:
    assert instance.replay
    retire_replayed_timesteps(instances, [instance])
    writer, history, logged = instance.writer, instance.history, instance.replay.last_segment.checksums
    for name, now, then in zip(checksum_names(instances.buffers), history.checksums, logged, strict=True):
        if now != then:
            return f"{name} differed"
    if (writer.running, tuple(writer.episodes)) != (history.position.running, history.position.episodes):
        return "episodes ended elsewhere"
    return ""
