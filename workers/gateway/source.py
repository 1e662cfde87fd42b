"""A gateway's source of fragments. It takes the rollout loop's place under the worker's protocol."""

import gc
import hashlib
import sys
import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rollmq.brokers.security.tls import server_context
from rollmq.brokers.system import inherited_socket
from rollmq.schemas.errors import EnvError, Error
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.policy_file import Network
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.messages import Failure
from rollmq.schemas.wire.orders import Lease, Order
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.factory import Factory
from rollmq.workers.envs.handle import EnvHandle, failure_of
from rollmq.workers.gateway.client_state import ClientState
from rollmq.workers.gateway.episode_tracker import EpisodeTracker
from rollmq.workers.gateway.fragments import fragments_of
from rollmq.workers.gateway.server import GatewayServer, Ports
from rollmq.workers.outbox import Outbox
from rollmq.workers.rollout.fragments import FragmentGroup
from rollmq.workers.supervision.launch_spec import GatewayPorts
from rollmq.workers.supervision.watchdog import BUILD


class SlotBlockLease:
    """A gateway's one lease, which is a block of slot numbers with no history and no env."""

    building = replayable = False
    fingerprint: Fingerprint | None = None

    def __init__(self) -> None:
        self.current: Lease | None = None
        self.spaces: EnvSpaces | None = None
        self.build_seconds: dict[int, float] = {}
        self.failures: dict[int, Failure] = {}

    def open(self, leases: Sequence[Lease]) -> None:
        for lease in leases:
            self.current, self.build_seconds = lease, {lease.token: 0.0}

    def drop(self, slots: list[int]) -> None:
        if self.current and self.current.slot in slots:
            self.current = None

    def restore_progress(self) -> dict[str, Any]:
        return {}


class GatewaySource:
    """It outlives a learner, so that clients find its ports open."""

    uncut_steps = 0  # `run` is given the credit before these, and compares them itself
    inexact_causes: tuple[str, ...] = ()

    def __init__(self, ports: GatewayPorts, factory: Factory | None) -> None:
        self._ports, self._factory = ports, factory
        sys.setswitchinterval(0.0001)  # a cut must not keep clients from their actions
        gc.set_threshold(20_000)  # waiting transitions are many objects and no garbage
        gc.freeze()  # or a full collection would walk all that is imported, while clients wait
        self.leases = SlotBlockLease()
        self.order: Order | None = None
        self.steps = self._credit = self._fragment_rows = 0
        self._tracker: EpisodeTracker | None = None
        self._cut_due = threading.Event()
        self._incarnation = ""
        self._awaited: Collection[str] = ()
        self._just_cut: list[_Sent] = []
        self._unacknowledged: deque[tuple[int, list[_Sent]]] = deque()  # by the number of their last data message
        native, rllink = (inherited_socket(fd) if fd >= 0 else None for fd in ports.fds)
        tls = server_context(*ports.tls) if ports.tls else None
        self._server = GatewayServer(Ports(native, rllink, tls, ports.insecure), self._paused)
        self._server.on_rows = self._check_cut_due

    def join(self, spec: RunSpec) -> "GatewaySource":
        self.spec = spec
        self.leases.spaces = _spaces_of(self._factory, spec) if self._factory else self._ports.spaces
        return self

    def close(self) -> None:
        with self._server.lock:
            self.order = self._tracker = self.leases.current = None
            self._credit, self._awaited, self._just_cut = 0, (), []
            self._unacknowledged.clear()
        self._server.use(None)

    @property
    def working(self) -> bool:
        return bool(self._tracker and self.leases.current)

    def owes(self, order: Order) -> bool:
        return bool(order.stream and self.leases.current and self.leases.spaces)

    def release_networks(self) -> None:
        """Its clients may ask for an action at any moment, so it keeps them."""

    def abandon(self) -> None:
        """External simulators cannot go back, so their episodes go on."""

    def begin(self, order: Order, networks: Mapping[str, Network], earlier: Sequence[Order] = ()) -> None:
        if order is self.order:
            return
        assert self.leases.spaces
        with self._server.lock:
            self.order = order
            if self._tracker:
                self._tracker.switch_order(order, networks)
            else:
                self._tracker = EpisodeTracker(self.spec, self.leases.spaces, order, networks)
                if self.spec.knows_clients:
                    self._tracker.learner = hashlib.sha256(self._incarnation.encode()).hexdigest()[:8]
                self._server.use(self._tracker)
            self._fragment_rows = _fragment_rows(self._tracker)

    def run(self, seconds: float, credit: int) -> None:
        """The server's thread does the work, so this waits until a cut is due."""
        if not self._server.alive:
            raise Error("The gateway's ports have failed")
        with self._server.lock:
            was_paused, self._credit = self._paused(), credit
            self._cut_due.clear()
            self._check_cut_due()
        if was_paused:
            self._server.wake()
        if credit > 0:
            self._cut_due.wait(seconds)

    def settle(self) -> bool:
        """What waits in the queue is cut whatever the credit, because nobody else could send it."""
        if self._credit != sys.maxsize:
            self._credit = sys.maxsize
            self._server.use(None)
        return True

    def _paused(self, more_steps: int = 0) -> bool:
        if not (self._tracker and (self.spec.pause or self.spec.pace_clients)):
            return False
        return self._tracker.row_queue.steps + more_steps >= self._credit

    def _check_cut_due(self) -> None:
        if not self._tracker or (steps := self._tracker.row_queue.steps) < min(self._credit, self._fragment_rows):
            return
        if 0 < min(self._credit, self._message_rows(self._tracker)) <= steps and not self.cut_due:
            self._cut_due.set()

    def _message_rows(self, tracker: EpisodeTracker) -> int:
        """A fragment costs as much as many rows, so a message for several clients holds more."""
        several = self._fragment_rows * min(max(tracker.row_queue.clients, 1), 4)
        return min(several, tracker.row_queue.cut_rows, max(self._credit, self._fragment_rows))

    @property
    def cut_due(self) -> bool:
        return self._cut_due.is_set()

    def cut(self) -> list[FragmentGroup]:
        """Without credit it sends only the steps for which the learner holds a batch open, and says which are due."""
        tracker, lease = self._tracker, self.leases.current
        if not (tracker and lease):
            return []
        with self._server.lock:
            order, only = tracker.order, None if self._credit > 0 else self._awaited
            oldest = order.version - order.max_lag
            shares = tracker.row_queue.take(self._message_rows(tracker), self._fragment_rows, oldest, only)
            for share in shares:
                share.client.sent_steps += share.steps
                self._credit -= share.steps
        if not shares:
            return []
        group = fragments_of(shares, tracker.layouts, lease, order, self.steps)
        self.steps = group.fragments[-1].end.step
        self._just_cut += [_Sent(share.client, share.steps, share.tally.events) for share in shares]
        return [group]

    def follow(self, incarnation: str, outbox: Outbox, awaited: Collection[str]) -> None:
        """Takes the learner's news: what it has acknowledged, and for which clients it waits."""
        self._incarnation, self._awaited = incarnation, awaited
        if self._just_cut:
            self._unacknowledged.append((outbox.last_number, self._just_cut))
            self._just_cut = []
        while self._unacknowledged and self._unacknowledged[0][0] <= outbox.acknowledged:
            with self._server.lock:
                for client, steps, events in self._unacknowledged.popleft()[1]:
                    client.sent_steps -= steps
                    if client.kept:
                        client.kept.release(events)

    @property
    def awaited(self) -> bool:
        """Whether the learner waits for a step that may come at any moment."""
        return bool(self._awaited)


class _Sent(NamedTuple):
    client: ClientState
    steps: int
    events: list[int]


def _fragment_rows(tracker: EpisodeTracker) -> int:
    """A batch is made of whole fragments, so a large one would swell it, and its update with it."""
    return min(tracker.row_queue.cut_rows, max(tracker.order.stream // 4, 64))


def _spaces_of(factory: Factory, spec: RunSpec) -> EnvSpaces:
    handle = EnvHandle(factory, 0, spec)
    try:
        return handle.calls[BUILD](None).spaces
    except Exception as error:
        failure = failure_of(error, "build")
        raise EnvError(f"The env of --spaces-from {failure.summary}", traceback=failure.traceback) from None
    finally:
        handle.close()
