"""The run's history as the learner knows it: where each instance stands, and what each open order still lacks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from rollmq.learner.collection.clients.backlog import Backlog
from rollmq.learner.collection.clients.repeats import without_repeats
from rollmq.learner.collection.clients.table import Client, ClientTable
from rollmq.learner.collection.snapshot import DropCounters, SlotHistory, Snapshot
from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.rows import Rows
from rollmq.schemas.wire.orders import Fragment, Lease, LogSegment, Order
from rollmq.schemas.wire.run_spec import RunSpec

MAX_LOG_STEPS = 100_000
MAX_LOG_BYTES = 16 << 20
MAX_ALL_LOGS_BYTES = 128 << 20  # so that one assignment can carry them all


def max_log_bytes(spec: RunSpec) -> int:
    return min(MAX_LOG_BYTES, MAX_ALL_LOGS_BYTES // max(len(spec.instances), 1))


def full_log_notice(spec: RunSpec, slot: int, too_long: bool) -> str:
    limit = f"{MAX_LOG_STEPS:,} steps" if too_long else f"{max_log_bytes(spec):,} bytes"
    fixes = ["shorten the episodes"] + ["lower --reseed-steps"] * bool(spec.reseed_steps and not spec.stepped)
    if not too_long and max_log_bytes(spec) < MAX_LOG_BYTES:
        limit += f", which is its share of {MAX_ALL_LOGS_BYTES >> 20} MiB among {len(spec.instances):,} envs"
        fixes.append("use fewer envs")
    return (
        f"The replay log of slot {slot} has passed {limit}, and others may follow. Until such an env starts a new log, "
        f"a lost worker{'' if spec.stepped else ' or a resume'} cuts its episode, and the run is then no longer "
        f"bit-exact. To prevent that, {', or '.join(fixes)}"
    )


def _segment_bytes(segment: LogSegment) -> int:
    """As a lease carries it, apart from base64. Only a log's last segment keeps its carry, so that is left out."""
    resets = len(msgspec.json.encode(segment.resets)) if segment.resets else 0
    return 200 + sum(map(len, segment.actions)) + 11 * len(segment.checksums) + resets


class RowRange(NamedTuple):
    """Where a fragment's rows lie in its data message, for each policy."""

    slot: int
    rows: Sequence[Rows]
    starts: Sequence[int]
    stops: Sequence[int]
    fragment: Fragment | None = None  # only in a recorded run

    @property
    def size(self) -> int:
        return sum(self.stops) - sum(self.starts)

    def rows_since(self, version: int) -> int:
        """How many of its rows are of this version or a later one."""
        spans = zip(self.rows, self.starts, self.stops, strict=True)
        return sum(int(np.count_nonzero(rows.columns["version"][i:j] >= version)) for rows, i, j in spans)


class _Arrival(NamedTuple):
    fragment: Fragment
    row_range: RowRange
    history: SlotHistory | None  # after it; a gateway has none
    client: Client | None = None

    @property
    def source(self) -> str:
        return self.client.key if self.client else ""


@dataclass(frozen=True)
class FinishedOrder:
    order: Order
    ranges: list[RowRange]
    ends: dict[int, SlotHistory]  # of the instances that it moved
    drops: DropCounters


@dataclass
class _OpenOrder:
    order: Order
    owing: set[int]
    ranges: list[RowRange] = field(default_factory=list)
    ends: dict[int, SlotHistory] = field(default_factory=dict)
    drops: DropCounters = field(default_factory=DropCounters)
    fresh_steps: int = 0
    served: dict[str, int] = field(default_factory=dict)  # of those, by their source


class OrderTracker:
    def __init__(self, spec: RunSpec, snapshot: Snapshot, replay: bool, clients: ClientTable | None = None) -> None:
        self.clients = clients or ClientTable()
        self._spec, self._replay = spec, replay
        self._log_bytes = max_log_bytes(spec)
        self._open: dict[int, _OpenOrder] = {}
        self.finished: list[FinishedOrder] = []
        self.stream: Order | None = None  # the last order, if it is a stream's: it stands even when its batch is full
        self._backlog: Backlog[_Arrival] = Backlog()
        self.backlog_steps = 0
        self.advances = 0  # it rises whenever an open order lacks less
        self.full_log = ""  # says which replay log was the first to pass its limit
        # For a rewind: the count of external steps before the last order, and the external fragments that it took.
        self._external: tuple[int, list[_Arrival]] = 0, []
        self._counted: tuple[Snapshot | None, int] = None, 0
        self.snapshot, self.histories = snapshot, dict(snapshot.histories)

    @property
    def orders(self) -> tuple[Order, ...]:
        return (self.stream,) if self.stream else tuple(open_order.order for open_order in self._open.values())

    @property
    def missing_steps(self) -> int:
        """Of the batch that a stream is filling."""
        return sum(max(one.order.stream - one.fresh_steps, 0) for one in self._open.values())

    @property
    def awaited(self) -> set[int]:
        """The instances that the oldest open order waits for."""
        return next(iter(self._open.values())).owing if self._open else set()

    @property
    def steps(self) -> int:
        """Counted once for each snapshot, since every status asks and the count visits every slot."""
        if self._counted[0] is not self.snapshot:
            self._counted = self.snapshot, self.snapshot.steps(self._spec)
        return self._counted[1]

    def delivered(self, slot: int) -> int:
        return self.histories[slot].position.step

    def steps_to_restore(self, slot: int, replayable: bool) -> int | None:
        """If the instance were moved now. None unless it rests, and would go on exactly."""
        exact = replayable and not self.snapshot.drops.inexact_restarts
        never_rests = len(self.orders) > 1 or self.stream  # orders are given ahead
        if self.owes(slot) and not (exact and never_rests):
            return None
        lease = self.lease(slot, 0)
        if lease.no_log or (lease.log and not exact):
            return None
        return lease.position.step - lease.position.seeded_at if lease.log else 0

    def owes(self, slot: int) -> bool:
        return bool(self.stream) or any(slot in open_order.owing for open_order in self._open.values())

    def issue(self, order: Order) -> None:
        owing = {slot for slot in self.histories if order.stream or order.quota(slot, self._spec.slots)}
        self._open[order.number], self.stream = _OpenOrder(order, owing), order if order.stream else None
        self._external = self.snapshot.drops.external_steps, []
        self.clients.settle_batch()
        self.fill_from_backlog()

    def rewind(self, snapshot: Snapshot) -> None:
        """Withdraws all that came after `snapshot`. External simulators cannot go back, so their rows queue again."""
        before, taken = self._external
        if withdrawn := before == snapshot.drops.external_steps:
            self.clients.withdraw_batch()
        arrivals, self._backlog = [*(taken if withdrawn else ()), *self._backlog], Backlog()
        for arrival in arrivals:
            if arrival.fragment.external:
                self._backlog.append(arrival.source, arrival)
        self._open.clear()
        self.finished.clear()
        self.stream, self.backlog_steps = None, sum(arrival.row_range.size for arrival in self._backlog)
        self.snapshot, self.histories = snapshot, dict(snapshot.histories)

    def lease(self, slot: int, token: int) -> Lease:
        history = self.histories[slot]
        if history.position.needs_replay(self._spec.reseed_steps):
            no_log = history.no_log if self._replay else "replay is off (--no-replay)"
            return Lease(slot, token, history.position, () if no_log else history.log, no_log)
        return Lease(slot, token, history.position, (), history.no_log if history.position.seeded_at < 0 else "")

    def give_up_episode(self, slot: int, reason: str) -> None:
        """The next seed is skipped too, as the failure may lie in an episode of which nothing has arrived."""
        position = self.histories[slot].position
        episodes = tuple(episode + 1 for episode in position.episodes or (-1,) * self._spec.instance_size)
        self.histories[slot] = SlotHistory(
            replace(position, seeded_at=-1, running=False, episodes=episodes), no_log=reason
        )

    def add(self, fragment: Fragment, row_range: RowRange) -> None:
        """In a stream it only queues. Call `fill_from_backlog` after a message's last fragment."""
        slot, end = fragment.slot, fragment.end
        if fragment.external:
            if self.stream and (arrival := self._from_gateway(fragment, row_range)):
                self._queue(arrival)
            return
        if self._spec.record:
            row_range = row_range._replace(fragment=fragment)
        history = self.histories[slot]
        open_order = next((open_order for open_order in self._open.values() if slot in open_order.owing), None)
        ordered = self.stream or (open_order and end.order == open_order.order.number)
        if not ordered or not history.position.step == fragment.start < end.step:
            raise ProtocolError(f"a fragment of slot {slot} does not continue at step {history.position.step}")
        if not len(end.done) == len(end.episodes) == len(end.tasks) == self._spec.instance_size:
            raise ProtocolError(f"a fragment of slot {slot} is for an instance of another size")
        self.histories[slot] = history = self._extend(history, fragment)
        if self.stream:
            self._queue(_Arrival(fragment, row_range, history))
        elif open_order:
            self.advances += 1
            open_order.ranges.append(row_range)
            _count_drops(open_order, fragment)
            if not open_order.order.owed(slot, self._spec.slots, end):
                open_order.owing.remove(slot)
                open_order.ends[slot] = history
                if not open_order.owing:
                    self._close_finished()

    def _from_gateway(self, fragment: Fragment, row_range: RowRange) -> _Arrival | None:
        """None if it only says which steps are to come."""
        if fragment.end.step - fragment.start != row_range.size:
            raise ProtocolError("a gateway's fragment does not have a row for each step")
        if not fragment.client:  # a gateway of an earlier release
            return _Arrival(fragment, row_range, None)
        client = self.clients.hear(fragment.client)
        fragment, others = without_repeats(fragment, client.seen, row_range.rows, row_range.starts)
        if others is not None:
            row_range = RowRange(fragment.slot, others, [0] * len(others), fragment.rows)
        if not (row_range.size or fragment.dropped or fragment.late_rewards or fragment.expired):
            return None
        return _Arrival(fragment, row_range, None, client)

    def _queue(self, arrival: _Arrival) -> None:
        self._backlog.append(arrival.source, arrival)
        self.backlog_steps += self._spec.steps_in(arrival.fragment)

    def fill_from_backlog(self) -> None:
        """Fills a stream's batch with whole fragments, so that its snapshot lies between fragments."""
        while self.stream and self._open:
            (open_order,) = self._open.values()
            is_full = open_order.fresh_steps >= open_order.order.stream
            if is_full and not self._hold(open_order):
                open_order.owing.clear()
                self._close_finished()
            elif arrival := self._backlog.pop(open_order.served, self.clients.awaited if is_full else None):
                self._take(open_order, arrival)
            else:
                return

    def _hold(self, open_order: _OpenOrder) -> bool:
        order = open_order.order
        oldest = order.version - order.max_lag

        def has_queued(client: str) -> bool:
            ranges = (arrival.row_range for arrival in self._backlog.of(client))
            return any(rows.rows_since(oldest) > rows.rows_since(oldest + 1) for rows in ranges)

        return self.clients.hold(order, has_queued, may_grow=open_order.fresh_steps < 2 * order.stream)

    def _take(self, open_order: _OpenOrder, arrival: _Arrival) -> None:
        fragment, row_range, history, client = arrival
        order, steps = open_order.order, self._spec.steps_in(fragment)
        self.backlog_steps -= steps
        if history:
            open_order.ends[fragment.slot] = history
        else:
            self._external[1].append(arrival)
        _count_drops(open_order, fragment)
        if fragment.end.flush_epoch != order.flush_epoch:
            open_order.drops = open_order.drops.plus(DropCounters(dropped_rows=row_range.size))
            if client:
                self.clients.count(client, used=0, stale=0, discarded=fragment.dropped + steps)
            return
        open_order.ranges.append(row_range)
        fresh = steps
        if row_range.size:
            fresh = steps * row_range.rows_since(order.version - order.max_lag) // row_range.size
        open_order.fresh_steps += fresh
        open_order.served[arrival.source] = open_order.served.get(arrival.source, 0) + fresh
        self.advances += fresh
        if client:
            self.clients.count(client, used=fresh, stale=steps - fresh, discarded=fragment.dropped)

    def _close_finished(self) -> None:
        while self._open and not self.awaited:
            done = self._open.pop(next(iter(self._open)))
            self.snapshot = self.snapshot.after(done.ends, done.drops)
            self.finished.append(FinishedOrder(done.order, done.ranges, done.ends, done.drops))

    def _extend(self, history: SlotHistory, fragment: Fragment) -> SlotHistory:
        log_segment, end = fragment.log_segment, fragment.end
        if not self._replay:
            return SlotHistory(end, no_log="replay was off (--no-replay)")
        if log_segment.is_seeded:
            history = SlotHistory()
        if history.no_log:
            return SlotHistory(end, no_log=history.no_log)
        size = history.size + _segment_bytes(log_segment)
        too_long = end.step - end.seeded_at > MAX_LOG_STEPS
        if too_long or size + sum(map(len, log_segment.carry)) > self._log_bytes:
            self.full_log = self.full_log or full_log_notice(self._spec, fragment.slot, too_long)
            limit = f"its replay log passed {MAX_LOG_STEPS:,} steps or {self._log_bytes:,} bytes"
            return SlotHistory(end, no_log=limit)
        log = history.log
        if log and any(log[-1].carry):  # only the last segment's is ever read
            log = (*log[:-1], replace(log[-1], carry=()))
        return SlotHistory(end, (*log, log_segment), size)


def _count_drops(open_order: _OpenOrder, fragment: Fragment) -> None:
    if not (fragment.dropped or fragment.late_rewards or fragment.inexact_reason or fragment.external):
        return
    reason = f"slot {fragment.slot} at step {fragment.start}: {fragment.inexact_reason}"
    drops = DropCounters(
        dropped_rows=fragment.dropped,
        late_rewards=fragment.late_rewards,
        inexact_restarts=1 if fragment.inexact_reason else 0,
        reasons=(reason,) if fragment.inexact_reason else (),
        expired_episodes=fragment.expired,
        external_steps=fragment.end.step - fragment.start if fragment.external else 0,
    )
    open_order.drops = open_order.drops.plus(drops)
