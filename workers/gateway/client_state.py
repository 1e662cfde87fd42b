"""What a gateway knows of one client: the events that it keeps, and the steps that wait to be sent. No I/O."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rollmq.workers.gateway.transition import Transition

MAX_KEPT_EVENTS, MAX_KEPT_BYTES = 250_000, 64 << 20

Loss = Literal["dropped", "late", "expired"]  # of rows, rewards and episodes


class KeptEvents:
    """The gateway's record of the events that a client keeps. It decides for the client which may be forgotten."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}  # by number, oldest first
        self._bytes = 0
        self._released: list[int] = []

    def add(self, number: int, size: int) -> None:
        self.sizes[number] = size
        self._bytes += size
        # The oldest go first, so that a replay never has a step without the event that ended it.
        while len(self.sizes) > MAX_KEPT_EVENTS or self._bytes > MAX_KEPT_BYTES:
            self.release(list(itertools.islice(self.sizes, len(self.sizes) // 16 + 1)))

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if (size := self.sizes.pop(number, None)) is not None:
                self._bytes -= size
                self._released.append(number)

    def take_released(self) -> list[tuple[int, int]]:
        if not (released := self._released):
            return []
        self._released = []
        return as_ranges(released)


def as_ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    ranges, start, stop = [], 0, -1
    for number in sorted(numbers):
        if number > stop:
            ranges.append((start, stop))
            start = number
        stop = number + 1
    return [*ranges, (start, stop)][1:]


class Settled(NamedTuple):
    """Events that make no row. They queue behind the rows before them, which may need them for a replay."""

    events: Sequence[int]
    loss: Loss | None = None
    amount: int = 1


@dataclass(slots=True)
class Tally:
    """What has left a client's queue since its last fragment."""

    events: list[int] = field(default_factory=list)
    losses: dict[Loss, int] = field(default_factory=dict)
    numbers: dict[Loss, list[int]] = field(default_factory=dict)  # of those losses that a replay could count again

    def add(self, settled: Settled) -> None:
        self.events += settled.events
        if settled.loss:
            self.losses[settled.loss] = self.losses.get(settled.loss, 0) + settled.amount
            self.numbers.setdefault(settled.loss, []).extend(settled.events[:1])

    def keep_only(self, kept: KeptEvents) -> None:
        for numbers in (self.events, *self.numbers.values()):
            numbers[:] = [number for number in numbers if number in kept.sizes]


@dataclass(eq=False)
class ClientState:
    """One session of a client. Only clients of protocol 2 have `kept`."""

    name: str
    label: str = ""
    kept: KeptEvents | None = None
    session: str = ""
    first_own_event: int = 0  # those before it were sent to an earlier learner
    replaced: bool = False  # by another session

    last_request: int = -1
    at_work: bool = False  # on that request
    paused: bool = False  # it waits for the learner, and so cannot finish the steps that it has begun
    last_answer: bytes = b""

    queue: deque[Transition | Settled] = field(default_factory=deque)
    queued_steps: int = 0
    sent_steps: int = 0  # that the learner has not acknowledged
    tally: Tally = field(default_factory=Tally)
    versions: dict[int, int] = field(default_factory=dict)  # how many steps of each have an action and are still here
    reported_versions: tuple[int, ...] = ()
