"""The run's history as the learner knows it: where each instance stands, and what each open order still lacks."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.messages import Fragment, Lease, Order, Page, Position, RunSpec
from rollmq.schemas.rows import Rows

MAX_LOG_STEPS = 100_000
MAX_LOG_BYTES = 16 << 20
MAX_ALL_LOGS_BYTES = 128 << 20  # so that one plan can carry them all
MAX_REASONS = 10


class Trail(Struct, frozen=True, gc=False):
    """An instance's position, and the log from which another env can be brought there."""

    position: Position = Position()
    log: tuple[Page, ...] = ()
    size: int = 0
    no_log: str = ""


class Tally(Struct, frozen=True):
    """What was not delivered, or not exactly."""

    dropped_rows: int = 0
    late_rewards: int = 0
    inexact_restarts: int = 0
    reasons: tuple[str, ...] = ()
    expired_episodes: int = 0
    outside_steps: int = 0  # no trail counts these

    def plus(self, other: "Tally") -> "Tally":
        return Tally(
            self.dropped_rows + other.dropped_rows,
            self.late_rewards + other.late_rewards,
            self.inexact_restarts + other.inexact_restarts,
            (self.reasons + other.reasons)[:MAX_REASONS],
            self.expired_episodes + other.expired_episodes,
            self.outside_steps + other.outside_steps,
        )


class Border(Struct, frozen=True):
    """Everything about the envs between two batches. It never changes, so holding on to one is a snapshot."""

    trails: dict[int, Trail]
    tally: Tally = Tally()

    def steps(self, spec: RunSpec) -> int:
        own = sum(trail.position.step for trail in self.trails.values())
        return own * spec.instance_size + self.tally.outside_steps


def first_border(spec: RunSpec) -> Border:
    return Border(dict.fromkeys(spec.instances, Trail()))


class Piece(NamedTuple):
    """Where a fragment's rows lie in its parcel, for each policy."""

    slot: int
    rows: Sequence[Rows]
    starts: Sequence[int]
    stops: Sequence[int]

    @property
    def size(self) -> int:
        return sum(self.stops) - sum(self.starts)

    def since(self, version: int) -> int:
        """How many of its rows are of this version or a later one."""
        spans = zip(self.rows, self.starts, self.stops, strict=True)
        return sum(int(np.count_nonzero(rows.columns["version"][i:j] >= version)) for rows, i, j in spans)


class _Arrival(NamedTuple):
    fragment: Fragment
    piece: Piece
    trail: Trail | None  # after it; a gateway has none


@dataclass(frozen=True)
class Finished:
    order: Order
    pieces: list[Piece]
    ends: dict[int, Trail]  # of the instances that it moved
    tally: Tally


@dataclass
class _Open:
    order: Order
    owing: set[int]
    pieces: list[Piece] = field(default_factory=list)
    ends: dict[int, Trail] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    fresh_steps: int = 0


class Ledger:
    def __init__(self, spec: RunSpec, border: Border, replay: bool) -> None:
        self._spec, self._replay = spec, replay
        self._log_bytes = min(MAX_LOG_BYTES, MAX_ALL_LOGS_BYTES // max(len(spec.instances), 1))
        self._open: dict[int, _Open] = {}
        self.finished: list[Finished] = []
        self.stream: Order | None = None  # the last order, if it is a stream's: it stands even when its batch is full
        self._backlog: deque[_Arrival] = deque()
        self.backlog_steps = 0
        self._outside: tuple[int, list[_Arrival]] = 0, []  # such steps before the last order, and what it took
        self.border, self.trails = border, dict(border.trails)

    @property
    def orders(self) -> tuple[Order, ...]:
        return (self.stream,) if self.stream else tuple(entry.order for entry in self._open.values())

    @property
    def missing_steps(self) -> int:
        """Of the batch that a stream is filling."""
        return sum(entry.order.stream - entry.fresh_steps for entry in self._open.values())

    @property
    def awaited(self) -> set[int]:
        """The instances that the oldest open order waits for."""
        return next(iter(self._open.values())).owing if self._open else set()

    def owes(self, slot: int) -> bool:
        return bool(self.stream) or any(slot in entry.owing for entry in self._open.values())

    def issue(self, order: Order) -> None:
        owing = {slot for slot in self.trails if order.stream or order.quota(slot, self._spec.slots)}
        self._open[order.number], self.stream = _Open(order, owing), order if order.stream else None
        self._outside = self.border.tally.outside_steps, []
        self._drain()

    def rewind(self, border: Border) -> None:
        """Withdraws all that came after `border`. Outside simulators cannot go back, so their rows queue again."""
        before, taken = self._outside
        arrivals = [*(taken if before == border.tally.outside_steps else ()), *self._backlog]
        self._backlog = deque(arrival for arrival in arrivals if arrival.fragment.outside)
        self._open.clear()
        self.finished.clear()
        self.stream, self.backlog_steps = None, sum(arrival.piece.size for arrival in self._backlog)
        self.border, self.trails = border, dict(border.trails)

    def lease(self, slot: int, token: int) -> Lease:
        trail = self.trails[slot]
        if trail.position.needs_replay(self._spec.reseed_steps):
            no_log = trail.no_log if self._replay else "replay is off (--no-replay)"
            return Lease(slot, token, trail.position, () if no_log else trail.log, no_log)
        return Lease(slot, token, trail.position, (), trail.no_log if trail.position.seeded < 0 else "")

    def give_up_episode(self, slot: int, reason: str) -> None:
        """The next seed is skipped too, as the failure may lie in an episode of which nothing has arrived."""
        position = self.trails[slot].position
        episodes = tuple(episode + 1 for episode in position.episodes or (-1,) * self._spec.instance_size)
        self.trails[slot] = Trail(replace(position, seeded=-1, running=False, episodes=episodes), no_log=reason)

    def add(self, fragment: Fragment, piece: Piece) -> None:
        slot, end = fragment.slot, fragment.end
        if fragment.outside:
            if end.step - fragment.start != piece.size:
                raise ProtocolError("a gateway's fragment does not have a row for each step")
            if self.stream:
                self._queue(_Arrival(fragment, piece, None))
            return
        trail = self.trails[slot]
        entry = next((entry for entry in self._open.values() if slot in entry.owing), None)
        ordered = self.stream or (entry and end.order == entry.order.number)
        if not ordered or not trail.position.step == fragment.start < end.step:
            raise ProtocolError(f"a fragment of slot {slot} does not continue at step {trail.position.step}")
        if not len(end.done) == len(end.episodes) == len(end.tasks) == self._spec.instance_size:
            raise ProtocolError(f"a fragment of slot {slot} is for an instance of another size")
        self.trails[slot] = trail = self._extend(trail, fragment)
        if self.stream:
            self._queue(_Arrival(fragment, piece, trail))
        elif entry:
            entry.pieces.append(piece)
            _count(entry, fragment)
            if not entry.order.owed(slot, self._spec.slots, end):
                entry.owing.remove(slot)
                entry.ends[slot] = trail
                if not entry.owing:
                    self._close_finished()

    def _queue(self, arrival: _Arrival) -> None:
        self._backlog.append(arrival)
        self.backlog_steps += self._spec.steps_in(arrival.fragment)
        self._drain()

    def _drain(self) -> None:
        """Fills a stream's batch with whole fragments, oldest first, so that its border lies between fragments."""
        while self._backlog and self._open:
            (entry,), arrival = self._open.values(), self._backlog.popleft()
            fragment, piece, trail = arrival
            order, steps = entry.order, self._spec.steps_in(fragment)
            self.backlog_steps -= steps
            if trail:
                entry.ends[fragment.slot] = trail
            else:
                self._outside[1].append(arrival)
            _count(entry, fragment)
            if fragment.end.era != order.era:
                entry.tally = entry.tally.plus(Tally(dropped_rows=piece.size))
                continue
            entry.pieces.append(piece)
            entry.fresh_steps += (
                steps * piece.since(order.version - order.max_lag) // piece.size if piece.size else steps
            )
            if entry.fresh_steps >= order.stream:
                entry.owing.clear()
                self._close_finished()

    def _close_finished(self) -> None:
        while self._open and not self.awaited:
            done = self._open.pop(next(iter(self._open)))
            self.border = Border(self.border.trails | done.ends, self.border.tally.plus(done.tally))
            self.finished.append(Finished(done.order, done.pieces, done.ends, done.tally))

    def _extend(self, trail: Trail, fragment: Fragment) -> Trail:
        page, end = fragment.page, fragment.end
        if not self._replay:
            return Trail(end, no_log="replay was off (--no-replay)")
        if page.resets and page.resets[0].seeded:
            trail = Trail()
        size = trail.size + 200 + sum(map(len, page.actions)) + 50 * len(page.resets)
        if trail.no_log or size > self._log_bytes or end.step - end.seeded > MAX_LOG_STEPS:
            limit = f"its replay log passed {MAX_LOG_STEPS:,} steps or {self._log_bytes:,} bytes"
            return Trail(end, no_log=trail.no_log or limit)
        log = trail.log
        if log and any(log[-1].carry):  # only the last page's is ever read
            log = (*log[:-1], replace(log[-1], carry=()))
        return Trail(end, (*log, page), size)


def _count(entry: _Open, fragment: Fragment) -> None:
    if fragment.dropped or fragment.late_rewards or fragment.broken or fragment.outside:
        reasons = (f"slot {fragment.slot} at step {fragment.start}: {fragment.broken}",) if fragment.broken else ()
        outside = fragment.expired, (fragment.end.step - fragment.start) * fragment.outside
        entry.tally = entry.tally.plus(Tally(fragment.dropped, fragment.late_rewards, len(reasons), reasons, *outside))
