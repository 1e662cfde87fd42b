"""The rollout loop: choose actions for the envs that are ready, send them, and take whichever results have come.

Envs never wait for each other within an order, so a slow one holds up only itself.
"""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import Network
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire.orders import Order, Reset
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.handle import EnvFailure, failure_of
from rollmq.workers.envs.pools import InlinePool, Pool
from rollmq.workers.inference.action_sampling import NOT_FINITE
from rollmq.workers.rollout import replay_recovery
from rollmq.workers.rollout.action_selection import ActionSelector
from rollmq.workers.rollout.fast_path import FastPath, can_take_fast_path
from rollmq.workers.rollout.fragments import FragmentGroup, cut_fragments
from rollmq.workers.rollout.instance import RESTING, WORKING, Instance, State
from rollmq.workers.rollout.instance_set import InstanceSet
from rollmq.workers.rollout.replay_log import ReplayLog
from rollmq.workers.supervision.watchdog import BUILD, CALLS, RESET, STEP

CUT_BYTES = 12 << 20  # stepping stops when the buffers hold this much, and from half of it a cut is due
PART_BYTES = 16 << 20  # where one turn has filled them beyond this, the cut is made in parts


class Rollout:
    def __init__(self, spec: RunSpec, pool: Pool, journal_prefix: str = "") -> None:
        self.spec, self._pool = spec, pool
        self.leases = InstanceSet(spec, pool, journal_prefix)  # the instances that this worker holds
        self.order: Order | None = None
        self.steps = 0  # in the fragments that it has cut
        self.inexact_causes: tuple[str, ...] = ()
        self._selectors: list[ActionSelector] = []  # one for each policy

    def close(self) -> None:
        self._pool.close(self.spec.instances)

    # Orders.

    @property
    def working(self) -> bool:
        return self.leases.count(*WORKING) > 0

    def owes(self, order: Order) -> bool:
        return any(instance.owes(order) for instance in self.leases.built())

    def begin(self, order: Order, networks: Mapping[str, Network], earlier: Sequence[Order] = ()) -> None:
        """Sets to work every resting instance that owes this order, and none of the `earlier` ones."""
        if self.order is None or self.order.number != order.number or not self._selectors:
            assert order.stream or not self.working
            policies = zip(self.leases.buffers, self.spec.policies.names, strict=True)
            self.order = order
            self._selectors = [ActionSelector(buffer, name, order, networks) for buffer, name in policies]
        if order.stream:
            self._switch_in_flight(order)
        resting = sorted(self.leases.having(*RESTING), key=attrgetter("slot"))
        joining = [instance for instance in resting if _may_join(instance, order, earlier)]
        flushed = {instance for instance in joining if instance.history.position.flush_epoch != order.flush_epoch}
        self.leases.discard_timesteps(list(flushed))
        for instance in flushed:
            instance.abandon_episodes()
        for instance in joining:
            instance.begin(order)
            if instance.state is State.BUILT and instance not in flushed:
                replay_recovery.restore(instance, self.spec)
            self._advance(instance)

    def release_networks(self) -> None:
        """Only while nothing is at work. `begin` brings the next."""
        self._selectors = []

    def _switch_in_flight(self, order: Order) -> None:
        """A stream's instances take up new weights as they go. For a flush they stop, and join again after a cut."""
        for instance in self.leases.having(*WORKING):
            if instance.quota.order.flush_epoch == order.flush_epoch:
                instance.quota.order = order
            elif not instance.replay:
                instance.quota.stop_step = instance.writer.step
                if instance.state is State.READY:
                    self.leases.move(instance, State.IDLE)

    def abandon(self) -> None:
        """The order was withdrawn or finished elsewhere, so the leases of the instances at work on it are void."""
        self.leases.drop([instance.slot for instance in self.leases.having(*WORKING)])

    # Stepping.

    def run(self, seconds: float, credit: int = sys.maxsize) -> None:
        """Works until the order is done here, a cut is due, envs have been built, or time or credit is spent."""
        leases, buffers, deadline = self.leases, self.leases.buffers, time.monotonic() + seconds
        capacity = self._capacity
        is_first = leases.env_spec is None  # the learner waits for that env's spaces
        while (building := leases.building) or self.working:
            if credit > 0 and (ready := leases.having(State.READY)):
                credit -= self._step(ready, deadline, credit, room=capacity - buffers[0].size)
            wait = max(deadline - time.monotonic(), 0.0) if credit > 0 or building else 0.0
            if self._take_results(wait):  # a reset that is done at once lets its instance keep up with the others
                self._take_results(0.0)
            if self.spec.info_keys:  # the first array under a key widens every timestep
                capacity = self._capacity
            full = sum([buffer.size for buffer in buffers]) >= capacity
            # Each return costs a look at every instance, so thousands of quick builds must not each cause one.
            has_built = building and (is_first or not leases.building)
            if not wait or has_built or full or leases.count(State.AWAITING_CUT):
                break
        self._record_logp()
        leases.free_replaced_envs()
        if self.order and not leases.building:
            self._inspect_envs(self.order)
        leases.check()

    @property
    def _capacity(self) -> int:
        """The timesteps that the buffers may hold."""
        return CUT_BYTES // max((buffer.timestep_bytes for buffer in self.leases.buffers), default=1)

    def _inspect_envs(self, order: Order) -> None:
        causes, refusal = self._pool.inspect(order.tasks)
        self.inexact_causes = causes + self.leases.inexact_causes
        for instance in self.leases.built() if refusal else ():
            self.leases.fail(instance, EnvFailure("invalid", refusal, step=instance.writer.step), in_call=False)

    def settle(self) -> bool:
        """Takes the results of the calls that are under way. True when no env is inside a step any more."""
        self._take_results(0.0)
        self.leases.check()
        return not self.leases.count(State.STEPPING)

    def _step(self, ready: list[Instance], deadline: float, credit: int, room: int) -> int:
        """Steps the instances that are ready, once or on the fast path many times. Returns the steps begun."""
        all_ready = len(ready) == self.leases.count(*WORKING) and not (self.leases.building or self.leases.journaled)
        if all_ready and isinstance(self._pool, InlinePool) and can_take_fast_path(self._selectors[0], ready):
            whole_turns = math.ceil(credit / len(ready)) * len(ready)
            return self._take_fast_path(ready, deadline, min(room, whole_turns))
        live = [instance for instance in ready if not instance.replay]
        if len(live) < len(ready):
            self._repeat_logged_actions([instance for instance in ready if instance.replay])
        if live:
            self._act(live)
        return len(ready) * self.spec.instance_size

    def _act(self, instances: list[Instance]) -> None:
        writers = [instance.writer for instance in instances]
        try:
            actions = [one.act(writers[0].gather(writers, policy)) for policy, one in enumerate(self._selectors)]
        except Error as error:
            self._fail_without_action(instances, error)
        else:
            self._send(instances, actions)

    def _send(self, instances: list[Instance], actions: list[Arrays]) -> None:
        if self.leases.journaled:
            self.leases.write_journals(instances)
        move, stepping = self.leases.move, State.STEPPING
        for instance in instances:
            move(instance, stepping)
        writers = [instance.writer for instance in instances]
        self._pool.submit(STEP, zip(instances, writers[0].scatter(writers, actions), strict=True))

    def _take_fast_path(self, instances: list[Instance], deadline: float, max_steps: int) -> int:
        assert isinstance(self._pool, InlinePool)
        path = FastPath(self._selectors[0], instances, self._pool)
        if error := path.run(deadline, max_steps):
            self._fail_without_action(instances, error)
            return path.steps
        for instance, failure in path.failures.items():
            self.leases.fail(instance, failure)
        self.leases.check()
        self.advance_all(instances)
        return path.steps

    def _fail_without_action(self, instances: list[Instance], error: Error) -> None:
        if not self.leases.check():  # an observation may be the cause, and then the others can go on
            for instance in instances:
                self.leases.fail(instance, EnvFailure("invalid", f"got no action: {error}"), in_call=False)
            self.leases.check()

    def _take_results(self, wait: float) -> bool:
        """Writes the results that the pool has ready into the buffers. True if that led to a reset."""
        leases, undecided = self.leases, []
        move, ready = leases.move, State.READY
        for call, results in self._pool.results(wait):
            for instance, result in results:
                try:
                    if type(result) is EnvFailure:
                        leases.fail(instance, instance.failed_reset(result) if call == RESET else result)
                    elif call == BUILD:
                        leases.finish_build(instance, result)
                    else:
                        writer = instance.writer
                        if call == STEP:
                            writer.add_step(result)
                        else:
                            writer.add_reset(result)
                        if writer.step < instance.quota.stop_step and not writer.needs_reset:
                            move(instance, ready)
                        else:
                            undecided.append(instance)
                except Exception as error:  # whatever an env returns, it must not end the worker
                    leases.fail(instance, failure_of(error, CALLS[call]))
        leases.check()  # so that no env is stepped on an observation that is unusable
        self.advance_all(undecided)
        return any(instance.state is State.RESETTING for instance in undecided)

    def _record_logp(self) -> None:
        for selector in self._selectors:
            for owner in set(selector.buffer.meta["owner"][selector.record_logp()].tolist()):
                self.leases.fail(self.leases.by_slot[owner], failure_of(Error(NOT_FINITE), "step"), in_call=False)

    # What an instance does next. `rollmq replay` extends the public ones, to film an episode and to stop after it.

    def advance_all(self, instances: list[Instance]) -> None:
        for instance in instances:
            if instance.state is not State.RELEASED:
                self._advance(instance)

    def _advance(self, instance: Instance) -> None:
        writer = instance.writer
        if instance.replay:
            self._advance_replay(instance, instance.replay)
        elif writer.step >= instance.quota.stop_step:
            self.leases.move(instance, State.IDLE)
        elif not writer.needs_reset:
            self.leases.move(instance, State.READY)
        elif self._streams and instance.uncut_steps and not isinstance(self._pool, InlinePool):
            # Its rows are sent first, because they could go stale during a slow reset.
            self.leases.move(instance, State.AWAITING_CUT)
        elif instance.recycling_due:
            self.leases.recycle(instance)
        else:
            self.send_reset(instance, instance.next_reset())

    def send_reset(self, instance: Instance, reset: Reset) -> None:
        self.leases.move(instance, State.RESETTING)
        self._pool.submit(RESET, [(instance, instance.start_reset(reset))])

    def _advance_replay(self, instance: Instance, replay: ReplayLog) -> None:
        step, last_step = instance.writer.step, instance.history.position.step
        if replay.resets and replay.resets[0].step == step:
            reset = replay.resets.popleft()
            instance.quota.stop_step = replay.resets[0].step if replay.resets else last_step
            self.send_reset(instance, reset)
        elif step == last_step:
            self.finish_replay(instance)
        elif instance.writer.needs_reset:
            self.finish_replay(instance, f"an episode ended early, at step {step}")
        else:
            self.leases.move(instance, State.READY)

    def _repeat_logged_actions(self, instances: list[Instance]) -> None:
        logged = {}
        for instance in instances:
            if (actions := replay_recovery.logged_actions(instance)) is None:
                self.finish_replay(instance, "it asked for more actions than the first time")
            else:
                logged[instance] = actions
        if logged:
            writers, joined = [instance.writer for instance in logged], []
            for policy, buffer in enumerate(self.leases.buffers):
                leaves = zip(*(actions[policy] for actions in logged.values()), strict=True)
                joined.append([np.concatenate(parts) for parts in leaves])
                buffer.set_actions(writers[0].gather(writers, policy), joined[-1])
            self.leases.replayed_steps += len(logged)
            self._send(list(logged), joined)

    def finish_replay(self, instance: Instance, difference: str = "") -> None:
        replay_recovery.finish_replay(self.leases, instance, difference)
        self._advance(instance)

    # Fragments.

    @property
    def _streams(self) -> bool:
        return bool(self.order and self.order.stream)

    @property
    def _buffered_bytes(self) -> int:
        return sum(buffer.size * buffer.timestep_bytes for buffer in self.leases.buffers)

    @property
    def uncut_steps(self) -> int:
        return sum(instance.uncut_steps for instance in self.leases.built()) * self.spec.instance_size

    @property
    def cut_due(self) -> bool:
        if self._streams and self.leases.count(State.AWAITING_CUT, *RESTING):
            return True
        return not self.working or self._buffered_bytes >= CUT_BYTES // 2

    def cut(self) -> list[FragmentGroup]:
        """Makes fragments of the steps that are in none yet."""
        candidates = self.leases.having(State.IDLE, State.READY, State.AWAITING_CUT)
        if self._streams:
            # A slow env is nearly always inside a step, so its earlier steps are cut without waiting for that one.
            # The recurrent state in its fragment is then one step ahead.
            candidates += [instance for instance in self.leases.having(State.STEPPING) if not instance.replay]
        candidates.sort(key=attrgetter("slot"))
        if replaying := [instance for instance in candidates if instance.replay]:
            replay_recovery.retire_replayed_timesteps(self.leases, replaying)
        due = [instance for instance in candidates if instance.uncut_steps and not instance.replay]
        self.leases.warn_of_overdue_recycling(due)
        parts, groups = min(len(due), self._buffered_bytes // PART_BYTES + 1), []
        for index in range(parts):
            part = due[index * len(due) // parts : (index + 1) * len(due) // parts]
            self.steps += sum(instance.uncut_steps for instance in part)
            try:
                groups.append(cut_fragments(self.leases, part))
            except Error as error:
                for instance in part:
                    self.leases.fail(instance, failure_of(error, "step"), in_call=False)
        self.leases.check()
        self.advance_all(self.leases.having(State.AWAITING_CUT))
        return groups


def _may_join(instance: Instance, order: Order, earlier: Sequence[Order]) -> bool:
    return (
        not (instance.order and instance.order.number == order.number)
        and instance.owes(order)
        and not any(map(instance.owes, earlier))
        and not instance.uncut_steps
    )
