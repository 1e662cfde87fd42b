"""The instances that a worker has leased, from the building of their envs to their release or their failure."""

import logging
import time
from collections.abc import Sequence

import msgspec
import numpy as np

from rollmq.schemas.errors import UsageError
from rollmq.schemas.fingerprint import listed
from rollmq.schemas.rows import policy_layouts
from rollmq.schemas.wire.messages import Failure, Restore
from rollmq.schemas.wire.orders import MAX_TRACE_BYTES, Lease, LogSegment, Trace, joined
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import EnvSpec
from rollmq.workers.envs.handle import EnvFailure
from rollmq.workers.envs.pools import Pool
from rollmq.workers.journal import Journal
from rollmq.workers.leased_envs import LeasedEnvs
from rollmq.workers.rollout.buffer import RolloutBuffer
from rollmq.workers.rollout.buffer_view import BufferView
from rollmq.workers.rollout.instance import RESTING, WORKING, Instance, State
from rollmq.workers.rollout.replay_log import encode_actions, pending_actions
from rollmq.workers.rollout.timestep_writers import WRITERS
from rollmq.workers.supervision.watchdog import BUILD, RESET

log = logging.getLogger("rollmq")


class InstanceSet(LeasedEnvs):
    def __init__(self, spec: RunSpec, pool: Pool, journal_prefix: str = "") -> None:
        super().__init__(spec, pool)
        self.records, self._journal_prefix = spec.record, journal_prefix
        self.journaled: set[Instance] = set()
        self._trace_bytes: dict[int, int] = {}  # of the failures that it still reports
        self.buffers: list[RolloutBuffer] = []  # one for each policy
        self.by_slot: dict[int, Instance] = {}
        self._by_state: list[dict[Instance, None]] = [{} for _ in State]  # each in the order of entering the state
        self._new_failures: list[tuple[Instance, EnvFailure, bool]] = []
        self._warned_of_counters = self._warned_of_age = False
        self.inexact_causes: tuple[str, ...] = ()

    @property
    def building(self) -> bool:
        return bool(self._by_state[State.BUILDING])

    # States.

    def move(self, instance: Instance, state: State) -> None:
        del self._by_state[instance.state][instance]
        self._by_state[state][instance] = None
        instance.state = state

    def having(self, *states: State) -> list[Instance]:
        return [instance for state in states for instance in self._by_state[state]]

    def count(self, *states: State) -> int:
        return sum([len(self._by_state[state]) for state in states])

    def built(self) -> list[Instance]:
        return self.having(*RESTING, *WORKING)

    # Leases.

    def open(self, leases: Sequence[Lease]) -> None:
        """Starts to build an env for each lease. An env that rests in one of these slots is used again."""
        slots = [lease.slot for lease in leases]
        reusable = {instance.slot for instance in self.having(*RESTING) if instance.writer.env_spec.seedable}
        self._release(slots)
        self._pool.close([slot for slot in slots if slot not in reusable])
        if not self.building:
            self._building_since = time.monotonic()
        for lease in leases:
            instance = self.by_slot[lease.slot] = Instance(lease, self._spec)
            self._by_state[instance.state][instance] = None
            if self._journal_prefix and lease.journal_until > lease.position.step:
                instance.journal = Journal(self._journal_prefix, lease.slot)
                self.journaled.add(instance)
            self._pool.submit(BUILD, [(instance, None)])

    def finish_build(self, instance: Instance, env_spec: EnvSpec) -> None:
        if instance.reset_after_build:
            self._finish_recycling(instance, env_spec)
            return
        if self._spec.recycle_steps:
            _refuse_to_recycle(env_spec)
        if self.env_spec is None:
            self.buffers = [RolloutBuffer(layouts) for layouts in policy_layouts(env_spec.spaces, self._spec)]
        self._check_built(env_spec)
        instance.attach(WRITERS[env_spec.kind](instance.slot, self._spec, env_spec, self.buffers))
        if env_spec.counters and instance.skips_steps and not self._warned_of_counters:
            self._warned_of_counters = True
            log.warning(
                "The env counts %s across its episodes, and restoring it has set that back. If its steps depend on "
                "that, the run is not what an unbroken one would be. Drive a curriculum by tasks instead",
                listed([f"self.{name}" for name in env_spec.counters]),
            )
        self.move(instance, State.BUILT)
        self._note_ready(instance.lease.token)

    def recycle(self, instance: Instance) -> None:
        """Builds its env anew, and then makes the seeded reset that is due."""
        instance.reset_after_build, instance.built_at = instance.next_reset(), instance.writer.step
        self.move(instance, State.RESETTING)
        self._pool.close([instance.slot])
        self._pool.submit(BUILD, [(instance, None)])

    def _finish_recycling(self, instance: Instance, env_spec: EnvSpec) -> None:
        assert instance.reset_after_build
        self._note_rebuilt()
        self._check_built(env_spec)
        if env_spec.counters:
            names = listed([f"self.{name}" for name in env_spec.counters])
            self.inexact_causes = (f"the env counts {names} across its episodes, and --recycle-steps set that back",)
        reset, instance.reset_after_build = instance.reset_after_build, None
        self._pool.submit(RESET, [(instance, instance.start_reset(reset))])

    def warn_of_overdue_recycling(self, instances: Sequence[Instance]) -> None:
        """An env that never comes to a seeded reset is never recycled."""
        spec = self._spec
        if not spec.recycle_steps or self._warned_of_age:
            return
        for instance in instances:
            if (age := instance.writer.step - instance.built_at) > 3 * max(spec.recycle_steps, spec.reseed_steps):
                self._warned_of_age = True
                together = " of all its sub-envs together" * (spec.instance_size > 1)
                log.warning(
                    "The env of slot %d has made %s steps in spite of --recycle-steps, which waits for a reset%s. "
                    "Bring one about with %s",
                    *(instance.slot, f"{age:,}", together, "a flush" if together else "--max-episode-steps"),
                )
                return

    def _restores(self) -> list[Restore]:
        return [
            Restore(one.slot, one.writer.step - one.built_at, one.history.position.step - one.built_at)
            for one in self.having(*WORKING)
            if one.replay
        ]

    def drop(self, slots: list[int]) -> None:
        self._release(slots)
        self._pool.close(slots)

    def _release(self, slots: list[int]) -> None:
        had_timesteps = []
        for slot in slots:
            self.failures.pop(slot, None)
            self._trace_bytes.pop(slot, None)
            if instance := self.by_slot.pop(slot, None):
                self._end_journal(instance)
                if instance.state is not State.BUILDING:
                    instance.writer.close_trajectories()
                    del self.build_seconds[instance.lease.token]
                    had_timesteps.append(instance)
                self.move(instance, State.RELEASED)
        self._by_state[State.RELEASED].clear()
        self.discard_timesteps(had_timesteps)

    # Buffers.

    def views(self, instances: Sequence[Instance]) -> list[BufferView]:
        """For each policy, the timesteps of these instances, which are in the order of their slots."""
        slots, steps = [instance.slot for instance in instances], [instance.writer.step for instance in instances]
        return [BufferView(buffer, slots, steps) for buffer in self.buffers]

    def retire_timesteps(self, views: Sequence[BufferView]) -> None:
        """Frees the timesteps whose rows are complete."""
        self._compact([view.still_needed for view in views])

    def discard_timesteps(self, instances: Sequence[Instance]) -> None:
        if slots := [instance.slot for instance in instances]:
            self._compact([~np.isin(buffer.meta["owner"][: buffer.size], slots) for buffer in self.buffers])

    def _compact(self, kept: Sequence[np.ndarray]) -> None:
        for policy, buffer in enumerate(self.buffers):
            new_indices = buffer.compact(kept[policy])
            for instance in self.built():
                instance.writer.reindex(policy, new_indices)

    # Failures.

    def write_journals(self, stepping: Sequence[Instance]) -> None:
        """Called once their actions are in the buffers, and before their envs get them."""
        for instance in self.journaled.intersection(stepping):
            if (step := instance.writer.step + 1) > instance.lease.journal_until:
                self._end_journal(instance)
            elif instance.journal:
                actions = pending_actions(self.buffers, instance.writer.pending)
                instance.journal.add_step(step, actions, instance.quota.order.flush_epoch)

    def _end_journal(self, instance: Instance) -> None:
        if instance.journal:
            instance.journal.discard()
            instance.journal = None
            self.journaled.remove(instance)

    def fail(self, instance: Instance, failure: EnvFailure, in_call: bool = True) -> None:
        """Notes a failure. It takes effect at the next `check`. Only one `in_call` would come again in a replay."""
        self._new_failures.append((instance, failure, in_call))

    def check(self) -> bool:
        """Releases the instances that have failed or have returned something unusable. True if there was the latter.

        An unusable observation is reported before any other failure, which may be only its consequence.
        """
        unusable = []
        for buffer in self.buffers:
            for index, reason in buffer.find_unusable():
                owner, slot, step = (buffer.meta[name].item(index) for name in ("owner", "slot", "step"))
                where = f" for slot {slot}" if self._spec.instance_size > 1 else ""
                failure = EnvFailure("invalid", f"returned {reason}{where}", step=step)
                unusable.append((self.by_slot[owner], failure, True))
        failures, self._new_failures = unusable + self._new_failures, []
        for instance, failure, in_call in failures:
            if instance.state is not State.RELEASED:
                report = _report(instance, failure)
                room = MAX_TRACE_BYTES - sum(self._trace_bytes.values())  # a report repeats all its failures
                trace = self._trace(instance, report.step) if in_call and room > 0 else None
                self.drop([instance.slot])
                if trace and (size := len(msgspec.json.encode(trace))) <= room:
                    report, self._trace_bytes[instance.slot] = msgspec.structs.replace(report, trace=trace), size
                self.failures[instance.slot] = report
        return bool(unusable)

    def _trace(self, instance: Instance, step: int) -> Trace | None:
        """Its calls up to the one that failed at this step."""
        history = instance.history
        if instance.order is None:
            return None
        if instance.replay:
            whole = joined(instance.lease.log)  # whose actions beyond this step are never read
            made = whole.resets[: len(whole.resets) - len(instance.replay.resets)]
            return Trace(instance.order.flush_epoch, step, LogSegment(made, whole.actions, ()))
        since = [max(history.position.step, history.seeded_at)]
        views = [BufferView(buffer, [instance.slot], [step]) for buffer in self.buffers]
        actions = tuple(own for view in views for (own,) in encode_actions(view, since))
        resets = tuple(reset for reset in history.resets if reset.step <= step)
        log = instance.own_log.up_to(LogSegment(resets, actions, ()))
        return Trace(instance.order.flush_epoch, step, log) if log else None


def _refuse_to_recycle(env_spec: EnvSpec) -> None:
    if not env_spec.seedable:
        raise UsageError("it cannot be seeded again, so a new copy would change the run. Leave out --recycle-steps")
    if env_spec.normalisers:
        raise UsageError(
            f"a new copy would lose the statistics of its {' and '.join(env_spec.normalisers)}. Leave out that "
            "wrapper, as rollmq normalises by itself, or leave out --recycle-steps"
        )


def _report(instance: Instance, failure: EnvFailure) -> Failure:
    step = failure.step
    if step is None:
        building = instance.state is State.BUILDING
        step = instance.lease.position.step if building else instance.writer.step + (instance.state != State.RESETTING)
    return Failure(
        slot=instance.slot,
        token=instance.lease.token,
        step=step,
        kind=failure.kind,
        summary=failure.summary,
        traceback=failure.traceback,
        task=failure.task,
        call=failure.call,
        order=instance.order.number if instance.order else -1,
    )
