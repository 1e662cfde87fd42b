"""The learner's side of the protocol, without I/O: messages and the time go in, boards and plans come out."""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from rollmq.learner import credit, placement
from rollmq.learner.gauge import Gauge
from rollmq.learner.ledger import Border, Ledger, Piece
from rollmq.learner.member import RESEND_SECONDS, Member
from rollmq.learner.strikes import Strikes, strike
from rollmq.schemas import parcels
from rollmq.schemas.errors import EnvError, Error, ProtocolError
from rollmq.schemas.messages import (
    BEAT_SECONDS,
    BLOCK,
    CREDIT_BYTES,
    Board,
    Broker,
    Busy,
    Death,
    Downward,
    EnvSpaces,
    Failure,
    Lease,
    Order,
    Parcel,
    Plan,
    Position,
    Report,
    RunSpec,
)
from rollmq.schemas.parcels import Frames
from rollmq.schemas.rows import Layouts, policy_layouts
from rollmq.schemas.spaces import show

BEATS_PER_SECOND = 250  # of a whole fleet: a larger one repeats itself less often, to spare Redis
MAX_BEAT_SECONDS = 10.0
BROKER_SECONDS = 2.0
HOLD_SECONDS = 3.0  # how long slots wait for a local worker that is starting
GATHER_SECONDS = 0.3  # and for the rest of a fleet, after its first worker
MOVE_SECONDS = 2.0  # an instance that takes longer to rebuild is not moved for balance


@dataclass(frozen=True)
class Rules:
    env_id: str = ""
    local_workers: int = 0
    worker_timeout: float = 10.0
    replay: bool = True
    external: bool = False


class Coordinator:
    def __init__(self, incarnation: str, spec: RunSpec, rules: Rules, border: Border, spaces: EnvSpaces | None) -> None:
        self.incarnation, self.spec, self.rules = incarnation, spec, rules
        self.ledger = Ledger(spec, border, rules.replay)
        self.spaces = spaces
        self.layouts: list[Layouts] = policy_layouts(spaces, spec) if spaces else []
        self.members: dict[str, Member] = {}
        self.brokers: dict[Broker, float] = {}
        self.free = set(spec.instances)
        self.error: Error | None = None
        self.notices: list[str] = []  # for the user
        self.closed = False
        self.gauge = Gauge()
        self._holders: dict[int, Member] = {}
        self._strikes: dict[int, Strikes] = {}
        self._gone: deque[str] = deque(maxlen=4096)
        self._now = 0.0
        self._counter = itertools.count(1)  # of revisions and tokens
        self._board_at = -math.inf
        self._first_order, self._last_order = 0, -1
        self._hold_until = 0.0
        self._started = self._unbalanced = False
        self._fruitless_deaths = 0
        self._step_bytes = 1.0  # in the last parcel
        self._steady = True  # whether a stream's last order kept the era

    # From the sampler.

    def issue(self, order: Order, rewind_to: Border | None = None) -> None:
        if order.number <= self._last_order:
            return
        self._last_order = order.number
        if rewind_to is not None:
            self.ledger.rewind(rewind_to)
            self.error, self._first_order, self._fruitless_deaths = None, order.number, 0
            self._strikes.clear()
            for slot, member in list(self._holders.items()):
                self._grant(slot, member)
        self._assign(rebalance=True)
        self._steady = not self.ledger.stream or self.ledger.stream.era == order.era
        self.ledger.issue(order)
        self._board_at = -math.inf

    def close(self) -> None:
        self.closed, self._board_at = True, -math.inf

    # From the fleet.

    def receive(self, message: Report | Busy | Death | Broker, now: float) -> None:
        self._now = now
        if isinstance(message, Report):
            if message.incarnation == self.incarnation and message.worker.name not in self._gone:
                self._hear(message)
        elif isinstance(message, Broker):
            if message not in self.brokers:
                self._board_at = -math.inf
                for other in self.members.values():
                    other.patience, other.resend_at = RESEND_SECONDS, min(other.resend_at, now + RESEND_SECONDS)
            self.brokers[message] = now
        elif isinstance(message, Death):
            self._bury(message)
        elif member := self.members.get(message.worker):
            member.heard, member.busy = now, message

    def accept(self, frames: Frames, now: float) -> None:
        self._now = now
        try:
            parcel = parcels.decode_header(frames)
        except ProtocolError as error:
            self.notices.append(f"Dropped a message from an unknown sender: {error}")
            return
        member = self.members.get(parcel.worker)
        if parcel.incarnation != self.incarnation or not member or parcel.number != member.received + 1:
            return  # an earlier learner's, a repeat, or one that overtook a lost parcel and will be sent again
        member.heard = now
        member.note_arrival(parcel.number, now)
        member.unacknowledged_bytes += sum(map(len, frames))
        member.stale |= member.unacknowledged_bytes >= CREDIT_BYTES // 4
        try:
            self._enter(parcel, frames, member)
        except ProtocolError as error:
            self._refuse(member, f"it sent a malformed parcel: {error}")

    def _enter(self, parcel: Parcel, frames: Frames, member: Member) -> None:
        if not member.admitted or not any(member.tokens.get(f.slot) == f.token for f in parcel.fragments):
            return
        rows = parcels.decode_rows(parcel, frames, self.layouts)
        starts, steps = [0] * len(rows), sum(map(self.spec.steps_in, parcel.fragments))
        member.credit = max(member.credit - steps, 0)
        self.gauge.note_work(parcel.worker, *parcel.seconds)
        if steps:
            member.stepped, self._step_bytes = self._now, max(sum(parcel.sizes), sum(map(len, frames))) / steps
        for fragment in parcel.fragments:
            stops = [start + count for start, count in zip(starts, fragment.rows, strict=True)]
            if member.tokens.get(fragment.slot) == fragment.token:  # the fence
                self.ledger.add(fragment, Piece(fragment.slot, rows, starts, stops))
                member.steps += self.spec.steps_in(fragment)
                member.built.setdefault(fragment.token, math.inf)
                self._fruitless_deaths = 0
                if fragment.broken:
                    self.notices.append(f"An episode was cut, and the run is no longer bit-exact: {fragment.broken}")
            starts = stops

    def _hear(self, report: Report) -> None:
        now, name = self._now, report.worker.name
        if not (member := self.members.get(name)):
            member = self._welcome(report)
        elif report.serial <= member.report.serial:
            return
        member.heard, member.report, member.busy = now, report, None
        member.note_steps(now)
        if report.leaving:
            self._gone.append(name)
            self._remove(member)
            return
        if report.acknowledged > member.received:  # by us, before we took it for dead
            member.note_arrival(report.acknowledged, now)
        member.note_gap(now)
        member.built |= {token: report.ready[token] for token in member.tokens.values() if token in report.ready}
        member.unconfirmed = {slot: item for slot, item in member.unconfirmed.items() if report.revision <= item[1]}
        member.stale |= report.acknowledged < member.received
        member.stale |= report.revision < member.revision and now - member.planned > 0.3
        if report.spaces and not member.admitted and not member.refusal and member.tokens:
            self._admit(member, report.spaces)
        for failure in report.failures:
            if member.tokens.get(failure.slot) == failure.token:
                self._fail(member, failure)

    def _welcome(self, report: Report) -> Member:
        member = self.members[report.worker.name] = Member(report.worker, self._now, report)
        ours, theirs = self.rules.env_id, report.worker.env_id
        if member.identity.ports and not self.rules.external:
            self._refuse(member, "it is a gateway, and the run was started without --external")
        elif member.identity.ports:
            self._grant_block(member)
            self._board_at = -math.inf
        elif ours and theirs and ours != theirs:
            self._refuse(member, f"its env is {theirs} and the run's is {ours}, so their spaces and rows would differ")
        elif self._cap(member) < 1:
            self._refuse(member, f"its --max-slots is below the {self.spec.instance_size} slots of one env object")
        if not self._started:
            self._hold_until = self._now + (HOLD_SECONDS if self.rules.local_workers else GATHER_SECONDS)
        self._unbalanced = True
        return member

    def _admit(self, member: Member, spaces: EnvSpaces) -> None:
        try:
            layouts = policy_layouts(spaces, self.spec)
            theirs = show(spaces)
        except ProtocolError as error:
            self._refuse(member, str(error))
            return
        if self.spaces is None:
            self.layouts, self.spaces, self._board_at = layouts, spaces, -math.inf
        if spaces == self.spaces:
            member.admitted = member.stale = self._unbalanced = True
        else:
            reason = f"its env's spaces differ from the run's. It has {theirs}; the run has {show(self.spaces)}"
            self._refuse(member, f"{reason}. Start it with the same ENV and --env-arg")

    def _refuse(self, member: Member, reason: str) -> None:
        member.refusal, member.stale = reason, True
        self.notices.append(f"Refused worker {member.label}: {reason}")
        self._release_all(member)

    def _bury(self, death: Death) -> None:
        if death.worker not in self._gone:
            self._gone.append(death.worker)
        if not (member := self.members.get(death.worker)):
            return
        if death.slot in member.tokens:
            step = self.ledger.trails[death.slot].position.step
            self._fail(member, Failure(death.slot, 0, step, "crashed", death.summary, death.traceback))
        else:
            self.notices.append(f"Worker {member.label} {death.summary}; {self._moving(member)}")
        self._fruitless_deaths += bool(member.tokens)
        if self._fruitless_deaths > 10 + 2 * len(self.members) and not self.error:
            message = f"Workers keep dying before they deliver a step. The last, {member.label}, {death.summary}"
            self.error = EnvError(message, death.slot, member.identity.host, death.traceback)
        if self._local(member):
            self._hold_until = self._now + HOLD_SECONDS
        self._remove(member)

    def _fail(self, member: Member, failure: Failure) -> None:
        slot, host = failure.slot, member.identity.host
        delivered = self.ledger.trails[slot].position.step
        strikes = self._strikes[slot] = strike(self._strikes.get(slot, Strikes()), failure, delivered, self._now)
        self._release(slot)
        when = f"at step {failure.step}" if failure.token else f"after step {delivered}"  # a supervisor cannot tell
        what = f"The env of slot {slot} on {host}, {when}, {failure.summary}"
        tasks = next((order.tasks for order in self.ledger.orders if order.number >= failure.order), ())
        task = failure.task if failure.task in range(len(tasks)) else None
        if task is not None:
            what += f". It was given entry {task} of the tasks, {tasks[task]!r:.200}"
        others = any(other.steps for other in self.members.values() if other is not member)
        if strikes.verdict == "stop" and others and not member.steps and not self._local(member):
            del self._strikes[slot]  # it works elsewhere, so the machine is at fault
            ours = f"the run's is {self.rules.env_id}" if self.rules.env_id else "the run's works elsewhere"
            self._refuse(member, f"its env, where {ours}, {failure.summary}\n{failure.traceback}".rstrip())
        elif strikes.verdict == "stop":
            tries = f" (failure {strikes.count} in a row)" if strikes.count > 1 else ""
            self.error = self.error or EnvError(what + tries, slot, host, failure.traceback, task)
        elif strikes.verdict == "new episode":
            self.ledger.give_up_episode(slot, f"its env failed {strikes.count} times in a row")
            self.notices.append(f"{what}. It starts a new episode")
        else:
            self.notices.append(f"{what}. It is built again")

    def _moving(self, member: Member) -> str:
        if member.identity.ports:
            return "it was a gateway, so the rows that it had not sent are lost"
        return f"its {len(member.tokens) * self.spec.instance_size} slots are rebuilt"

    def _remove(self, member: Member) -> None:
        self._release_all(member)
        del self.members[member.identity.name]

    # Leases.

    def _local(self, member: Member) -> bool:
        return member.identity.parent == self.incarnation and not member.identity.ports

    def _cap(self, member: Member) -> float:
        limit = member.identity.max_slots
        return math.inf if limit is None else limit // self.spec.instance_size

    def _release(self, slot: int) -> None:
        if member := self._holders.pop(slot, None):
            member.built.pop(member.tokens.pop(slot), None)
            member.unconfirmed.pop(slot, None)
            member.stale = True
        self.free.add(slot)

    def _release_all(self, member: Member) -> None:
        for slot in member.tokens.keys() & self._holders.keys():
            self._release(slot)
        member.tokens, member.unconfirmed = {}, {}

    @property
    def gateways(self) -> list[Member]:
        return [member for member in self.members.values() if member.identity.ports and not member.refusal]

    def _grant_block(self, member: Member) -> None:
        taken = {slot for other in self.gateways for slot in other.tokens}
        slot, token = next(n for n in itertools.count(BLOCK, BLOCK) if n not in taken), next(self._counter)
        member.tokens, member.unconfirmed = {slot: token}, {slot: (Lease(slot, token, Position()), token)}

    def _grant(self, slot: int, member: Member) -> None:
        self._release(slot)
        self.free.remove(slot)
        token = member.tokens[slot] = next(self._counter)
        member.unconfirmed[slot] = self.ledger.lease(slot, token), token
        self._holders[slot], member.stale, self._started = member, True, True

    @property
    def failing(self) -> list[int]:
        """The instances that have delivered nothing since their env failed."""
        trails = self.ledger.trails
        return sorted(
            slot for slot, strikes in self._strikes.items() if strikes.delivered == trails[slot].position.step
        )

    @property
    def holding(self) -> bool:
        """Whether free slots are being kept for workers that are about to come."""
        expected = self.rules.local_workers
        return self._now < self._hold_until and not 0 < expected <= sum(map(self._local, self.members.values()))

    def _assign(self, rebalance: bool) -> None:
        if not (self.free or rebalance) or self.error or self.closed or self.holding:
            return
        # A stranger must not set the spaces of a run that has workers of its own.
        anybody = self.spaces is not None or not self.rules.local_workers
        workers = {name: m for name, m in self.members.items() if not m.refusal and not m.identity.ports}
        able = {name: member for name, member in workers.items() if anybody or self._local(member)}
        caps = {name: self._cap(member) for name, member in able.items()}
        free = [slot for slot in self.free if slot not in self._strikes or self._strikes[slot].wait_until <= self._now]
        for slot, name in placement.place(free, {name: len(m.tokens) for name, m in able.items()}, caps).items():
            self._grant(slot, able[name])
        if rebalance and not self.free:
            self._unbalanced = False
            loads = {name: len(member.tokens) for name, member in able.items()}
            for slot, name in placement.rebalance(loads, caps, lambda name: self._movable(able[name])).items():
                self._grant(slot, able[name])

    def _movable(self, member: Member) -> list[int]:
        """Those not built yet, and those that rest between orders and can be rebuilt exactly and soon."""
        exact = member.report.replayable and not self.ledger.border.tally.inexact_restarts
        restless, costs = len(self.ledger.orders) > 1 or self.ledger.stream, {}  # with orders ahead, none ever rests
        for slot, token in member.tokens.items():
            if token not in member.built:
                costs[slot] = 0.0
            elif not self.ledger.owes(slot) or (exact and restless):
                lease = self.ledger.lease(slot, token)
                if not lease.no_log and (exact or not lease.log):
                    steps = lease.position.step - lease.position.seeded if lease.log else 0
                    costs[slot] = member.built[token] + steps * member.report.step_seconds
        return sorted((slot for slot in costs if costs[slot] < MOVE_SECONDS), key=lambda s: (costs[s] == 0, s))

    # To the fleet.

    def tick(self, now: float) -> list[Downward]:
        """Plans come before the board, so that nobody starts an order on a lease that it has just lost."""
        self._now = now
        for broker in [broker for broker, heard in self.brokers.items() if now - heard > BROKER_SECONDS]:
            self.notices.append(f"Lost the broker at {broker.front}")
            del self.brokers[broker]
            self._board_at = -math.inf
        for member in list(self.members.values()):
            if now - member.heard > self.rules.worker_timeout:
                if not member.refusal:
                    silence = f"has been silent for {self.rules.worker_timeout:g} s (--worker-timeout)"
                    self.notices.append(f"Worker {member.label} {silence}; {self._moving(member)}")
                self._remove(member)
            elif now >= member.resend_at and self.brokers:
                member.ask_again(next(self._counter), now)
        self._assign(self._unbalanced)
        if self.ledger.stream:
            self._give_credit(self.ledger.stream)
        outgoing: list[Downward] = [self._plan(member) for member in self.members.values() if member.stale]
        slowest = min(self.rules.worker_timeout / 4, MAX_BEAT_SECONDS)
        beat = max(min(len(self.members) / BEATS_PER_SECOND, slowest), BEAT_SECONDS)
        if now - self._board_at >= 1.25 * beat:
            self._board_at, brokers = now, tuple(sorted(broker.front for broker in self.brokers))
            spaces = None if all(member.admitted for member in self.gateways) else self.spaces
            revision, orders = next(self._counter), self.ledger.orders
            keys = {broker.front: broker.key for broker in self.brokers if broker.key}
            board = Board(self.incarnation, revision, self.spec, brokers, orders, self.closed, spaces, keys, beat)
            outgoing.append(board)
        return outgoing

    def _give_credit(self, order: Order) -> None:
        """One batch ahead hides the update. More would only age, and where tasks keep changing all would be lost."""
        most, ledger = int(credit.MAX_AHEAD_BYTES / self._step_bytes), self.ledger
        ahead = min(order.stream, most) if order.max_lag and self._steady else 0
        workers = [member for member in self.members.values() if not member.identity.ports]
        credit.share_out(workers, order.stream, ledger.missing_steps, ahead - ledger.backlog_steps)
        room = 0 if self.spec.pause else min(most, credit.MAX_OUTSIDE_STEPS) - ledger.backlog_steps
        credit.open_to(self.gateways, ledger.missing_steps, room)

    def _plan(self, member: Member) -> Plan:
        member.stale, member.unacknowledged_bytes = False, 0
        member.revision, member.planned = next(self._counter), self._now
        return Plan(
            self.incarnation,
            member.identity.name,
            member.revision,
            dict(member.tokens),
            tuple(lease for lease, _ in member.unconfirmed.values()),
            member.received,
            member.admitted,
            self._first_order,
            member.resends,
            member.refusal,
            member.credit,
            self._last_order if self.ledger.stream else 0,  # the plan may arrive before the board with new weights
        )
