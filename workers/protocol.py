"""The worker's side of the protocol, without I/O: messages and the time go in, reports and parcels come out."""

import sys
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from rollmq.schemas import parcels
from rollmq.schemas.errors import Error
from rollmq.schemas.graphs import Network
from rollmq.schemas.messages import CREDIT_BYTES, Board, Downward, Identity, Order, Parcel, Plan, Report, RunSpec
from rollmq.schemas.parcels import Frames
from rollmq.workers.cutting import Cut
from rollmq.workers.rollout import Rollout

if TYPE_CHECKING:
    from rollmq.workers.gateway.outlet import Outlet

Source: TypeAlias = "Rollout | Outlet"
Fetch = Callable[[str], Network | None]  # by a graph's name; None where it cannot be had now

CUT_SECONDS = 1.0  # a long order is delivered in parts, so that a crash costs little of it
STREAM_CUT_SECONDS = 0.1


@dataclass(frozen=True)
class Unacknowledged:
    number: int
    frames: Frames
    size: int
    steps: int


class Session:
    """A worker's dealings with one incarnation of the learner."""

    def __init__(self, identity: Identity, board: Board, rollout: Source, fetch: Fetch) -> None:
        self.identity, self.board, self.rollout, self._fetch = identity, board, rollout, fetch
        self._plan = Plan(board.incarnation, identity.name, 0, {}, (), 0, admitted=False)
        self._tokens: dict[int, int] = {}
        self._networks: dict[str, Network] = {}
        self._outbox: deque[Unacknowledged] = deque()
        self._made = self._sent = self._acknowledged = 0
        self._broker = ""
        self.attempt = 0
        self._serial = 0
        self._said: object = None
        self._said_at = self._cut_at = self._busy_seconds = self._posted_seconds = self._inference = 0.0

    def receive(self, message: Downward) -> None:
        if isinstance(message, Board):
            if message.revision > self.board.revision:
                self.board = message
        elif message.revision > self._plan.revision:
            self._follow(message)

    def _follow(self, plan: Plan) -> None:
        if plan.refusal:
            raise Error(f"The learner refused this worker: {plan.refusal}")
        while self._outbox and self._outbox[0].number <= plan.received:
            self._acknowledged = self._outbox.popleft().number
        if plan.resends and plan.resends != self._plan.resends:
            self._resend()
        self._plan = plan
        self.rollout.drop([slot for slot in self._tokens if slot not in plan.tokens])
        self.rollout.open([lease for lease in plan.leases if self._tokens.get(lease.slot) != lease.token])
        self._tokens = plan.tokens

    def _resend(self) -> None:
        self.attempt += 1
        self._sent = 0

    @property
    def streaming(self) -> bool:
        return any(order.stream for order in self.board.orders)

    def work(self, seconds: float, clock: Callable[[], float]) -> bool:
        """Builds or steps for about this long. False if nothing more can be done until the learner is heard."""
        rollout, started, before = self.rollout, clock(), self.rollout.order
        if rollout.working and before and not self._stands(before):
            rollout.abandon()
        if sum(parcel.size for parcel in self._outbox) >= CREDIT_BYTES:
            return False
        if order := self._next_order():
            self._cut_at = self._cut_at if rollout.working else started
            rollout.begin(order, self._networks, [other for other in self._orders if other.number < order.number])
        elif not rollout.building or rollout.working:
            return False
        # In a stream, rows age with each version, so those of the last one leave at once.
        superseded = bool(order and order.stream and order is not before)
        rollout.run(0 if superseded else seconds, self._credit)
        spent = self._credit <= 0
        self._busy_seconds += (clock() - started) * bool(order)
        for network in self._networks.values():
            self._inference, network.seconds = self._inference + network.seconds, 0.0
        if order and (rollout.cut_due or superseded or spent or clock() - self._cut_at >= self._cut_seconds):
            self._cut_at = clock()
            self._post(rollout.cut())
        return rollout.building or not spent

    def drain(self) -> bool:
        """Begins no step, and posts those that are made. True once the learner has them all."""
        rollout = self.rollout
        if not rollout.order or not self._stands(rollout.order):
            return not self._outbox
        if settled := rollout.settle():
            self._post(rollout.cut())
        return settled and not self._outbox

    @property
    def _orders(self) -> list[Order]:
        return [order for order in self.board.orders if order.number >= self._plan.first_order]

    def _stands(self, order: Order) -> bool:
        """Whether the order, or the stream that it belongs to, is still wanted."""
        return any(other.number == order.number or (other.stream and order.stream) for other in self.board.orders)

    def _next_order(self) -> Order | None:
        rollout = self.rollout
        under_way = rollout.order if rollout.working else None
        wanted = under_way if under_way and not under_way.stream else next(filter(rollout.owes, self._orders), None)
        if wanted and rollout.order and wanted.number == rollout.order.number:
            wanted = rollout.order
        # A stream's graph may be gone before it is fetched; a newer order is then on its way.
        return next(
            (order for order in (wanted, under_way) if order and self._plan.admitted and self._load(order)), None
        )

    @property
    def _credit(self) -> int:
        if not (self.rollout.order and self.rollout.order.stream):
            return sys.maxsize
        if self.rollout.order.number < self._plan.credit_from:
            return 0
        return self._plan.credit - sum(parcel.steps for parcel in self._outbox) - self.rollout.uncut_steps

    @property
    def _cut_seconds(self) -> float:
        return STREAM_CUT_SECONDS if self.streaming else CUT_SECONDS

    def _post(self, cuts: list[Cut]) -> None:
        for cut in cuts:
            self._made += 1
            seconds = self._busy_seconds - self._posted_seconds, self._inference
            self._posted_seconds, self._inference = self._busy_seconds, 0.0
            sender = self.board.incarnation, self.identity.name, self._made
            parcel = Parcel(
                *sender, cut.fragments, cut.extras, seconds, parcels.codec_for(self.board.spec, self.rollout.layouts)
            )
            frames = parcels.encode(parcel, cut.rows, self.rollout.layouts)
            steps = sum(map(self.board.spec.steps_in, cut.fragments))
            self._outbox.append(Unacknowledged(self._made, frames, sum(map(len, frames)), steps))

    def _load(self, order: Order) -> bool:
        networks = {}
        for name in order.graphs:
            if name not in self._networks and (network := self._fetch(name)):
                self._networks[name] = network
            if name not in self._networks:
                return False
            networks[name] = self._networks[name]
        self._networks = networks
        return True

    @property
    def broker(self) -> str | None:
        """Where parcels go. Workers spread over the brokers, and each resend tries the next one."""
        if not (brokers := self.board.brokers):
            return None
        choice = brokers[(zlib.crc32(self.identity.name.encode()) + self.attempt) % len(brokers)]
        if choice != self._broker:
            self._broker, self._sent = choice, 0
        return choice

    def send(self, push: Callable[[Frames], bool]) -> None:
        for parcel in self._outbox:
            if parcel.number > self._sent:
                if not push(parcel.frames):
                    return
                self._sent = parcel.number

    def report(self, now: float, leaving: bool = False, urgent: bool = False) -> Report | None:
        """At once when there is news, and otherwise as a heartbeat."""
        rollout, plan = self.rollout, self._plan
        news = plan.revision if plan.leases else 0, len(rollout.built) > 0, rollout.building, tuple(rollout.failures)
        if news == self._said and now - self._said_at < self.board.beat and not (leaving or urgent):
            return None
        self._said, self._said_at = news, now
        self._serial += 1
        return Report(
            self.board.incarnation,
            self.identity,
            self._serial,
            plan.revision,
            self._made,
            self._acknowledged,
            dict(rollout.built),
            tuple(rollout.failures.values()),
            None if plan.admitted else rollout.spaces,
            rollout.replayable,
            self._busy_seconds / max(rollout.steps, 1),
            leaving,
            rollout.order.version if rollout.order else 0,
        )


class Worker:
    """Follows whichever learner holds the run, and starts afresh with each."""

    def __init__(self, identity: Identity, rollouts: Callable[[RunSpec], Source], fetch: Fetch) -> None:
        self._identity, self._rollouts, self._fetch = identity, rollouts, fetch
        self.session: Session | None = None
        self._past: deque[str] = deque(maxlen=64)

    def receive(self, message: Downward) -> None:
        if message.incarnation in self._past:
            return
        if isinstance(message, Board) and (not self.session or self.session.board.incarnation != message.incarnation):
            self.end()
            self.session = Session(self._identity, message, self._rollouts(message.spec), self._fetch)
        elif self.session and self.session.board.incarnation == message.incarnation:
            self.session.receive(message)

    def end(self) -> None:
        if session := self.session:
            self.session = None
            self._past.append(session.board.incarnation)
            session.rollout.close()
