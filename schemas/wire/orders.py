"""The units of work: orders, leases on env instances, and the fragments that workers make of them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

SLOT_BLOCK = 1 << 20  # a run's own slots lie in the first block of numbers, and each gateway is leased another
MAX_TRACE_BYTES = 4 << 20

Task = dict[str, Any]
Whole = Annotated[int, Meta(ge=0)]

BEYOND_QUOTA = -1  # in place of a task, for an episode that a vector env plays on though the order does not want it
NOT_DETERMINISTIC = "its env is not deterministic"  # begins a fragment's `inexact_reason` when a replay has differed


class Position(Struct, frozen=True, array_like=True, gc=False):
    """Where an instance stands in its history. Each tuple has an entry for each of its slots, or none at first."""

    step: Whole = 0  # calls of the env's `step`
    seeded_at: int = -1  # the step of the last seeded reset, or -1 when the next reset must be seeded
    running: bool = False  # whether an episode is under way
    flush_epoch: int = 0
    order: int = -1  # the number of the order that it last worked on
    done: tuple[int, ...] = ()  # of that order's quota
    episodes: tuple[int, ...] = ()  # the number of the last episode that began
    tasks: tuple[int, ...] = ()

    def needs_replay(self, reseed_steps: int) -> bool:
        """Whether a fresh env must repeat steps to go on from here. It need not if a seeded reset comes next."""
        return self.seeded_at >= 0 and (self.running or self.step - self.seeded_at < reseed_steps)


class Order(Struct, frozen=True):
    """One batch's worth of work: `steps` for each instance, `episodes` over all slots, or a part of a stream."""

    number: int
    version: int = 0
    # The name of each policy's graph, or of one graph for each task. A policy that is absent acts at random.
    policies: dict[str, tuple[str, ...]] = {}
    opponents: tuple[str, ...] = ()  # frozen graphs for all agents but one; "" acts at random
    tasks: tuple[Task, ...] = ()
    flush_epoch: int = msgspec.field(default=0, name="era")  # each flush raises it, and no episode spans two
    steps: int = 0
    episodes: int = 0
    deterministic: bool = False
    stream: int = 0  # steps, from whichever slots make them. Workers go on, on credit, until another order comes
    max_lag: int = 0
    native: bool = False  # some of its graphs need the compiled kernels
    tasks_name: str = ""  # the hash of large tasks. They are then stored like a graph, and a run state leaves them out

    @property
    def graphs(self) -> set[str]:
        return {name for names in (*self.policies.values(), self.opponents) for name in names if name}

    @property
    def stored(self) -> set[str]:
        """The names of all that a worker must fetch for it."""
        return self.graphs | ({self.tasks_name} - {""})

    def quota(self, slot: int, slots: int) -> int:
        """How many steps or episodes this slot is to make, in a run of `slots`."""
        return self.steps or len(range(slot, self.episodes, slots))

    def owed(self, slot: int, slots: int, position: Position) -> bool:
        """Whether the instance that begins at `slot` still has work to do on this order."""
        if self.stream:
            return True
        if position.order != self.number:
            return position.order < self.number and self.quota(slot, slots) > 0
        if self.steps:
            return min(position.done, default=self.steps) < self.steps
        return any(done < self.quota(slot + index, slots) for index, done in enumerate(position.done))

    def task_index(self, slot: int, slots: int, done: int) -> int:
        """The task of the episode that a slot starts after `done` others, or BEYOND_QUOTA."""
        if self.episodes and done >= self.quota(slot, slots):
            return BEYOND_QUOTA
        return (slot + done * slots if self.episodes else slot) % (len(self.tasks) or 1)


class Reset(Struct, frozen=True, array_like=True, gc=False):
    """One call of the env's `reset`, for some of an instance's slots."""

    step: Whole
    seeded: bool
    sub_envs: tuple[Whole, ...]  # slots, counted from the instance's first
    episodes: tuple[int, ...]
    tasks: tuple[Task | int | None, ...]  # an index stands for one of an order's stored tasks

    def whole_tasks(self, stored: Sequence[Task] | Mapping[int, Task]) -> tuple[Task | None, ...]:
        """`stored` are those of any order in its flush epoch. New tasks come with a flush, which ends every log."""
        return tuple(stored[task] if isinstance(task, int) else task for task in self.tasks)


class LogSegment(Struct, frozen=True, array_like=True, gc=False):
    """What it takes to repeat one fragment, from its seeded reset if it has one. Only workers read it."""

    resets: tuple[Reset, ...]
    actions: tuple[bytes, ...]  # an array for each leaf of each policy's action space
    checksums: tuple[int, ...]  # since the seeded reset: for each policy, of each observation leaf and of the rewards
    carry: tuple[bytes, ...] = ()  # for each policy, what replay cannot rebuild: open rows' logp, and recurrent state

    @property
    def is_seeded(self) -> bool:
        """Whether it can be repeated without the segments before it."""
        return bool(self.resets and self.resets[0].seeded)


def joined(segments: Sequence[LogSegment]) -> LogSegment:
    """The resets and actions of consecutive segments, as one. One that has only resets may leave out its actions."""
    columns = zip(*(segment.actions for segment in segments if segment.actions), strict=True)
    return LogSegment(tuple(reset for one in segments for reset in one.resets), tuple(map(b"".join, columns)), ())


class Trace(Struct, frozen=True):
    """An instance's calls from its last seeded reset up to one that failed, for a crash file."""

    flush_epoch: int
    step: Whole  # once the last call has been made
    log: LogSegment


class Lease(Struct, frozen=True):
    """A worker's right to step one instance, and what it needs to bring a fresh env to the instance's position."""

    slot: Whole  # the instance's first
    token: int  # the learner takes only fragments that carry the newest one
    position: Position
    log: tuple[LogSegment, ...] = ()  # since the last seeded reset
    no_log: str = ""  # why there is no log, where one is needed
    journal_until: Whole = 0  # up to this step each call is first written down, as the env has crashed its worker


class ClientNote(Struct, frozen=True, omit_defaults=True, gc=False):
    """Whose steps a gateway's fragment has. The numbers are those of the client's events, from protocol 2 on."""

    client: Annotated[str, Meta(min_length=1, max_length=200)]
    name: Annotated[str, Meta(max_length=200)] = ""  # for people
    versions: tuple[int, ...] = ()  # of its steps that are still to come
    rows: tuple[Whole, ...] = ()  # the `act` of each row
    events: tuple[tuple[Whole, Whole], ...] = ()  # the ranges of all that this fragment accounts for
    # The first event of each thing that the fragment's fields of these names count.
    dropped: tuple[Whole, ...] = ()
    late_rewards: tuple[Whole, ...] = ()
    expired: tuple[Whole, ...] = ()


class Fragment(Struct, frozen=True, array_like=True, gc=False):
    """The steps of one instance from `start` up to `end.step`, all of one order."""

    slot: Whole
    token: int
    start: Whole
    end: Position
    rows: tuple[Whole, ...]  # how many, for each policy
    log_segment: LogSegment
    dropped: Whole = 0  # rows that a flush left open, or that lay beyond a quota of episodes
    late_rewards: Whole = 0  # rewards for agents that had left
    inexact_reason: str = ""  # why it does not continue the instance's history exactly
    expired: Whole = 0  # external episodes that were abandoned
    client: ClientNote | None = None
    earlier: LogSegment | None = None  # in a recorded run, the calls before the seeded reset of `log_segment`

    @property
    def external(self) -> bool:
        """Whether a gateway made it. Then it has no history to continue, and each of its rows is a step."""
        return self.slot >= SLOT_BLOCK
