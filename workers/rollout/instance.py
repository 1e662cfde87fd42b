"""One leased env object as the rollout loop sees it: its state, its progress on an order, and its next fragment."""

import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from msgspec import Struct

from rollmq.schemas.wire.orders import Fragment, Lease, LogSegment, Order, Position, Reset, Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.handle import EnvFailure
from rollmq.workers.inference.noise import episode_seed
from rollmq.workers.journal import Journal
from rollmq.workers.rollout.replay_log import OwnLog, ReplayLog, checksum_names, count_open_rows
from rollmq.workers.rollout.timestep_writers import TimestepWriter


class State(IntEnum):
    """What an instance is doing. Only `InstanceSet.move` changes it."""

    BUILDING = 0  # its env is being built
    BUILT = 1  # its env is fresh, and may have to replay the lease's log before its first order
    IDLE = 2  # it has finished an order
    READY = 3  # it waits for actions
    STEPPING = 4  # its env is inside `step`
    RESETTING = 5  # its env is inside `reset`, or is being built anew before that
    AWAITING_CUT = 6  # in a stream, its episode's rows are to be sent before a reset that may be slow
    RELEASED = 7  # its lease has ended, or its env has failed


RESTING = (State.BUILT, State.IDLE)
WORKING = (State.READY, State.STEPPING, State.RESETTING, State.AWAITING_CUT)


class Quota:
    """An instance's progress on one order."""

    def __init__(self, order: Order, slot: int, spec: RunSpec, position: Position) -> None:
        self.order, self._slot, self._slots = order, slot, spec.slots
        resumed = position.order == order.number
        self._done = list(position.done) if resumed else [0] * spec.instance_size
        self._first_step = position.step - (self._done[0] if order.steps else 0)
        # The loop steps on without a second look until this step, or until an episode ends.
        self.stop_step = self._first_step + order.steps if order.steps else sys.maxsize

    def count_episodes(self, sub_envs: Sequence[int], step: int) -> None:
        for sub_env in sub_envs:
            self._done[sub_env] += 1
        if all(done >= self.order.quota(slot, self._slots) for slot, done in enumerate(self._done, self._slot)):
            self.stop_step = step

    def task_index(self, sub_env: int) -> int:
        """Of the sub-env's next episode."""
        return self.order.task_index(self._slot + sub_env, self._slots, self._done[sub_env])

    def done_at(self, step: int) -> tuple[int, ...]:
        return (step - self._first_step,) * len(self._done) if self.order.steps else tuple(self._done)


class History(Struct, gc=False):
    """What the instance's next fragment must say besides its rows."""

    position: Position  # where the last fragment ended
    open_rows: int  # there
    seeded_at: int = -1
    checksums: list[int] = []  # since the seeded reset
    resets: list[Reset] = []  # since the last fragment, or the seeded reset if that is later
    earlier_resets: list[Reset] = []  # in a recorded run, the others since the last fragment
    dropped_rows: int = 0
    inexact_reason: str = ""


class Instance:
    writer: TimestepWriter  # once its env is built
    quota: Quota  # once it has begun an order

    def __init__(self, lease: Lease, spec: RunSpec) -> None:
        self.slot, self.lease, self._spec = lease.slot, lease, spec
        self.state = State.BUILDING
        self.history = History(lease.position, count_open_rows(lease.log[-1]) if lease.log else 0)
        self.replay: ReplayLog | None = None  # while it repeats the steps of a lost env
        self.reset_task: int | None = None  # the task of its last reset, for the message if the env rejects it
        self.built_at = lease.position.step  # the first step that its present env object has made or repeated
        self.reset_after_build: Reset | None = None  # while it is recycled
        self.own_log = OwnLog(lease.log, spec)
        self.journal: Journal | None = None

    def attach(self, writer: TimestepWriter) -> None:
        """Called when its env has been built."""
        self.writer = writer
        writer.restart(self.lease.position)
        if self.lease.position.step and not writer.env_spec.seedable:
            self.history.inexact_reason = "its env cannot be seeded again"
        elif writer.env_spec.normalisers and self.skips_steps:
            self.history.inexact_reason = f"the statistics of its {' and '.join(writer.env_spec.normalisers)} were lost"

    @property
    def skips_steps(self) -> bool:
        """Whether the slot has made steps that a fresh env will not repeat."""
        position = self.lease.position
        return bool(position.step and (position.seeded_at or not self.lease.log))

    @property
    def order(self) -> Order | None:
        """The one that it works on, or has last worked on."""
        return self.quota.order if hasattr(self, "quota") else None

    @property
    def uncut_steps(self) -> int:
        """Those that are in no fragment yet. The steps that a replay repeats do not count."""
        return max(self.writer.step - self.history.position.step, 0)

    def owes(self, order: Order) -> bool:
        return order.owed(self.slot, self._spec.slots, self.history.position)

    def begin(self, order: Order) -> None:
        self.quota = Quota(order, self.slot, self._spec, self.history.position)
        self.writer.episode_quota = self.quota if order.episodes else None

    def start_replay(self) -> None:
        self.replay = ReplayLog(self.lease.log, [buffer.layouts for buffer in self.writer.buffers])
        self.writer.step, self.writer.episode_quota = self.lease.position.seeded_at, None
        self.built_at = self.writer.step

    def end_replay(self) -> None:
        self.replay, self.writer.late_rewards = None, 0  # those were counted the first time
        self.begin(self.quota.order)

    def abandon_episodes(self, inexact_reason: str = "") -> None:
        """Goes back to the last fragment's end with no episode running, so that the next reset is seeded."""
        history = self.history
        history.dropped_rows += history.open_rows
        history.open_rows, history.seeded_at = 0, -1
        history.inexact_reason = inexact_reason or history.inexact_reason
        self.writer.restart(history.position)

    @property
    def _seed_due(self) -> bool:
        """Whether the next reset is a seeded one."""
        seeded_at, writer = self.history.seeded_at, self.writer
        due = seeded_at < 0 or writer.step - seeded_at >= self._spec.reseed_steps
        return due and len(writer.needs_reset) == self._spec.instance_size

    @property
    def recycling_due(self) -> bool:
        """After a seeded reset a fresh env is the same as a used one, so only then can one replace the other."""
        return 0 < self._spec.recycle_steps <= self.writer.step - self.built_at and self._seed_due

    def next_reset(self) -> Reset:
        """Numbers the next episode of each sub-env that needs one, chooses its task, and logs the reset."""
        writer, history, order = self.writer, self.history, self.quota.order
        sub_envs, episodes = tuple(writer.needs_reset), []
        tasks: list[Task | int | None] = []
        for sub_env in sub_envs:
            index = writer.tasks[sub_env] = self.quota.task_index(sub_env)
            episodes.append(int(writer.episodes[sub_env]) + 1)
            tasks.append(index if order.tasks_name else order.tasks[index] if order.tasks else None)
        if seeded := self._seed_due:
            history.earlier_resets += history.resets if self._spec.record else ()
            history.resets.clear()
        history.resets.append(Reset(writer.step, seeded, sub_envs, tuple(episodes), tuple(tasks)))
        return history.resets[-1]

    def start_reset(self, reset: Reset) -> tuple[Any, ...]:
        """Takes a new reset or a logged one, and returns the arguments of the adapter's `reset`."""
        writer, seeds = self.writer, None
        writer.start_episodes(reset)
        if self.journal:
            self.journal.add_reset(reset, self.quota.order.flush_epoch)
        self.reset_task, has_tasks = None, reset.tasks[0] is not None
        if has_tasks and not self.replay:
            indices = {int(writer.tasks[sub_env]) for sub_env in reset.sub_envs}
            self.reset_task = indices.pop() if len(indices) == 1 else None
        if reset.seeded:
            self.history.seeded_at = writer.step
            self.history.checksums = [0] * len(checksum_names(writer.buffers))
            episodes = zip(reset.sub_envs, reset.episodes, strict=True)
            seeds = [episode_seed(self._spec.seed, self.slot + sub_env, episode) for sub_env, episode in episodes]
        return reset.sub_envs, seeds, reset.whole_tasks(self.quota.order.tasks) if has_tasks else reset.tasks

    def failed_reset(self, failure: EnvFailure) -> EnvFailure:
        """The failure, with the step and the task of the reset that caused it."""
        return failure._replace(step=self.writer.step, task=self.reset_task)

    def end_fragment(
        self,
        rows: tuple[int, ...],
        actions: tuple[bytes, ...],
        carry: tuple[bytes, ...],
        dropped_rows: int,
        all_actions: tuple[bytes, ...] = (),
    ) -> Fragment:
        """Describes all steps since the last fragment, and starts the next one.

        `actions` are those since a seeded reset, if it had one. A recorded run also gives `all_actions`.
        """
        writer, history, order, earlier = self.writer, self.history, self.quota.order, None
        if all_actions and history.seeded_at > history.position.step:
            before = tuple(whole[: len(whole) - len(last)] for whole, last in zip(all_actions, actions, strict=True))
            earlier = LogSegment(tuple(history.earlier_resets), before, ())
        end = Position(
            step=writer.step,
            seeded_at=history.seeded_at,
            running=writer.running,
            flush_epoch=order.flush_epoch,
            order=order.number,
            done=self.quota.done_at(writer.step),
            episodes=tuple(map(int, writer.episodes)),
            tasks=tuple(map(int, writer.tasks)),
        )
        segment = LogSegment(tuple(history.resets), actions, tuple(history.checksums), carry)
        fragment = Fragment(
            slot=self.slot,
            token=self.lease.token,
            start=history.position.step,
            end=end,
            rows=rows,
            log_segment=segment,
            dropped=history.dropped_rows + dropped_rows,
            late_rewards=writer.late_rewards,
            inexact_reason=history.inexact_reason,
            earlier=earlier,
        )
        self.own_log.add(segment)
        self.history = History(end, count_open_rows(segment), history.seeded_at, history.checksums)
        writer.late_rewards = 0
        return fragment
