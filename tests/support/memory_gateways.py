"""The real client, gateway protocol and coordinator, joined in memory so that a test decides what is lost."""

import contextlib
import itertools
import types
from collections import deque
from unittest import mock

import msgspec

import rollmq
from rollmq._client import client as client_module
from rollmq._config.per_command_settings import SamplerSettings
from rollmq.learner.collection.batch_assembly import assemble
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet.membership import LearnerIdentity
from rollmq.learner.collection.snapshot import SamplerProgress, initial_snapshot
from rollmq.schemas.spaces.spaces_file import read_spaces
from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.messages import Broker, Identity
from rollmq.schemas.wire.orders import Order
from rollmq.workers.gateway import source
from rollmq.workers.gateway.conversation import Conversation, SessionOver, Shared, Wait
from rollmq.workers.gateway.sessions import Sessions
from rollmq.workers.protocol import Worker
from rollmq.workers.supervision.launch_spec import GatewayPorts
from support.external import PAIR

TICK = 0.05


class Server:
    """In place of the one with sockets."""

    alive, shared = True, None

    def __init__(self, ports, paused):
        self.lock, self.paused, self.waiting = contextlib.nullcontext(), paused, []

    def use(self, tracker):
        self.shared, self.waiting = tracker and Shared(Sessions(tracker), self.paused), []

    def wake(self):
        jobs, self.waiting = self.waiting, []
        for job in jobs:
            self.work(job)

    def work(self, job):
        for wait in job:
            if wait is Wait.CHANGE:
                return self.waiting.append(job)
            if wait is Wait.ACTIONS:
                pending, self.shared.pending = self.shared.pending, []
                self.shared.sessions.tracker.answer(pending)


class Gateway:
    def __init__(self, name, spaces):
        with mock.patch.multiple(source, GatewayServer=Server, gc=mock.DEFAULT, sys=types.SimpleNamespace(
            setswitchinterval=lambda _: None
        )):  # fmt: skip
            self.source = source.GatewaySource(GatewayPorts((-1, -1), (name,), spaces), None)
        self.server, self.name, self.paused = self.source._server, name, False
        self.worker = Worker(Identity(name, "host", 1, ports=(name,)), self.source.join, lambda name: None)


class Link:
    """In place of a client's connection. A call that would have to wait times out."""

    def __init__(self, run):
        self.run, self.address, self.gateway, self.is_open = run, "memory", None, False

    def connect(self, hello, deadline):
        self.gateway, self.answers = self.run.route(), deque()
        if not (self.gateway and self.gateway.server.shared):
            raise TimeoutError
        self.shared, self.is_open = self.gateway.server.shared, True
        self.conversation = Conversation(self.shared, self.answers.append, "host", False, False)
        return self.request(hello, deadline)

    def request(self, message, deadline, decoder=None):
        try:
            gateway = self.gateway
            if gateway not in self.run.gateways or gateway.server.shared is not self.shared or gateway.paused:
                raise ConnectionResetError
            gateway.server.work(self.conversation.answer(client_protocol.frame(message)[8:]))
            if not self.answers:
                raise TimeoutError
            if self.run.loses_answer():
                raise ConnectionResetError
        except (OSError, SessionOver) as error:
            self.close()
            raise ConnectionResetError() if isinstance(error, SessionOver) else error from None
        return (decoder or msgspec.json).decode(self.answers.popleft()[8:])

    def lost(self, error, deadline):
        if isinstance(error, TimeoutError):
            raise rollmq.Timeout("it would have to wait")

    def close(self):
        if self.is_open:
            self.conversation.close()
        self.is_open = False


class MemoryRun:
    def __init__(self, steps, spaces=PAIR, max_lag=10**6, **settings):
        self.settings = SamplerSettings(external=True, spaces_from=spaces, **{"stream": True} | settings)
        self.spaces, self.steps, self.max_lag = read_spaces(spaces), steps, max_lag
        self.now, self.gateways, self.batches, self._names = 0.0, [], [], itertools.count()
        self.loses_answer = self.loses_data = lambda: False
        self.route = lambda: next((gateway for gateway in self.gateways if not gateway.paused), None)
        self.start_learner()
        self.add_gateway()

    def start_learner(self):
        progress = SamplerProgress(initial_snapshot(self.settings.spec()))
        self.coordinator = Coordinator(LearnerIdentity(f"l{next(self._names)}"), self.settings, progress, self.spaces)
        self.version, self.dropped = 0, 0
        self._order()

    def _order(self):
        self.version += 1
        self.coordinator.issue(Order(self.version, self.version, stream=self.steps, max_lag=self.max_lag))

    def add_gateway(self):
        self.gateways.append(gateway := Gateway(f"g{next(self._names)}", self.spaces))
        self.coordinator.membership.changed = True
        while not gateway.server.shared:
            self.tick()
        return gateway

    def client(self, **options):
        with mock.patch.object(client_module, "GatewayConnection", lambda *_: Link(self)):
            return rollmq.Client(**options)

    def tick(self, count=1):
        """The learner takes at most one batch in each, and has a new version at once."""
        for _ in range(count):
            self.now += TICK
            coordinator = self.coordinator
            coordinator.receive(Broker("front", "back"), self.now)
            if coordinator.order_tracker.finished:
                finished = coordinator.order_tracker.finished.pop()
                batch, stale = assemble(finished, 0, coordinator.membership.layouts[0], False)
                self.batches.append(batch)
                self.dropped += finished.drops.dropped_rows + stale
                self._order()
            news = coordinator.tick(self.now)
            for gateway in self.gateways:
                if not gateway.paused:
                    self._work(gateway, news)

    def _work(self, gateway, news):
        for message in news:
            if getattr(message, "worker", gateway.name) == gateway.name:
                gateway.worker.receive(message)
        if not (session := gateway.worker.session):
            return
        for _ in range(8):
            gateway.source.follow(session.run_state.incarnation, session.outbox, session.awaited_clients)
            session.work(0, lambda: self.now)
        gateway.source.follow(session.run_state.incarnation, session.outbox, session.awaited_clients)
        if shared := gateway.server.shared:
            shared.sessions.tracker.advance(TICK)
            gateway.server.wake()
        session.outbox.choose_broker(["front"])
        session.outbox.send(lambda frames: self.loses_data() or self.coordinator.accept(frames, self.now) or True)
        if report := session.report(self.now):
            self.coordinator.receive(report, self.now)

    def finish(self):
        """Returns the rows of all batches, of which the last need not be full."""
        self.loses_answer = self.loses_data = lambda: False
        tracker = self.coordinator.order_tracker
        for _ in range(2000):
            self.tick()
            sessions = [gateway.worker.session for gateway in self.gateways]
            queued = sum(gateway.source._tracker.row_queue.steps for gateway in self.gateways)
            if not (queued or tracker.finished or any(session.outbox for session in sessions)):
                break
        if any(one.size for one in next(iter(tracker._open.values())).ranges):
            tracker._close_finished()
            self.tick()
        return self.batches
