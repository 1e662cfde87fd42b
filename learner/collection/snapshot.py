"""The state of sampling between two batches, which is what a checkpoint keeps of it."""

import msgspec
from msgspec import Struct

from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.wire.orders import LogSegment, Order, Position, Task
from rollmq.schemas.wire.run_spec import RunSpec

MAX_REASONS = 10


class SlotHistory(Struct, frozen=True, gc=False):
    """An instance's position, and the replay log from which another env can be brought there."""

    position: Position = Position()
    log: tuple[LogSegment, ...] = ()
    size: int = 0  # of the log, in bytes
    no_log: str = ""  # why the log was given up, if it was


class DropCounters(Struct, frozen=True):
    """What was not delivered, or not delivered exactly."""

    dropped_rows: int = 0
    late_rewards: int = 0
    inexact_restarts: int = 0
    reasons: tuple[str, ...] = ()  # of the first inexact restarts
    expired_episodes: int = 0
    external_steps: int = msgspec.field(default=0, name="outside_steps")  # no slot's history counts these

    def plus(self, other: "DropCounters") -> "DropCounters":
        return DropCounters(
            self.dropped_rows + other.dropped_rows,
            self.late_rewards + other.late_rewards,
            self.inexact_restarts + other.inexact_restarts,
            (self.reasons + other.reasons)[:MAX_REASONS],
            self.expired_episodes + other.expired_episodes,
            self.external_steps + other.external_steps,
        )


class Snapshot(Struct, frozen=True):
    """Everything about the envs between two batches."""

    histories: dict[int, SlotHistory] = msgspec.field(name="trails")  # by each instance's first slot
    drops: DropCounters = msgspec.field(default=DropCounters(), name="tally")

    def steps(self, spec: RunSpec) -> int:
        own = sum(history.position.step for history in self.histories.values())
        return own * spec.instance_size + self.drops.external_steps

    def after(self, histories: dict[int, SlotHistory], drops: DropCounters) -> "Snapshot":
        """The snapshot after a batch that brought some instances to these histories."""
        return Snapshot(self.histories | histories, self.drops.plus(drops))


def initial_snapshot(spec: RunSpec) -> Snapshot:
    return Snapshot(dict.fromkeys(spec.instances, SlotHistory()))


class SamplerProgress(Struct, frozen=True):
    """The snapshot, and what has been published. The orders here are templates, without a number or a quota."""

    snapshot: Snapshot = msgspec.field(name="border")
    version: int = 0
    flush_epoch: int = msgspec.field(default=0, name="era")
    tasks: tuple[Task, ...] = ()
    whole_batches: int = 0  # how many batches were of whole episodes; each has flush epochs of its own
    last: Order = Order(0)  # of the last batch
    ahead: tuple[Order, ...] = ()  # under a lag, those of the next batches
    graphs: dict[str, bytes] = {}  # that they name
    fingerprint: Fingerprint | None = None  # of the code that made the steps so far
    inexact_causes: tuple[str, ...] = ()  # why they cannot be made again, apart from inexact restarts

    @property
    def inexact_reasons(self) -> tuple[str, ...]:
        return (self.inexact_causes + self.snapshot.drops.reasons)[:MAX_REASONS]
