"""Workers so cheap that one machine holds thousands. Each has its own connections to Redis and to the broker.

A stand-in is a worker's own protocol and rollout loop, with one CartPole. A simulated worker runs no env and no policy:
it sends the same reports, and data messages of the same form and size, with made-up rows. Those of a host take turns
in one process, and share its policy.
"""

import functools
import os
import secrets
import selectors
import time

import numpy as np
import redis
import zmq
from common import ENV

from rollmq.brokers.control.redis_keys import Keys
from rollmq.brokers.control.redis_messaging import FleetControl
from rollmq.brokers.data.sender import Sender
from rollmq.native import kernels_version
from rollmq.schemas.rows import SCALARS, Rows, policy_layouts
from rollmq.schemas.wire import data_messages, messages
from rollmq.schemas.wire.messages import DataMessage, OptionalColumns, Report, RunState
from rollmq.schemas.wire.orders import Fragment, LogSegment, Position
from rollmq.schemas.wire.run_spec import SPEC_REVISION
from rollmq.workers import protocol
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.handle import EnvHandle
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.inference.loading import load_network
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.supervision.watchdog import BUILD, Watchdog

SLOT_MARK, VERSION_MARK = np.int64(0x5107_5107_5107), np.int64(0x7E85_7E85_7E85)


class StandIn:
    """It does what workers/service.py does."""

    def __init__(self, identity, control, fetch, sender):
        def rollout(spec):
            return Rollout(spec, InlinePool(resolve(ENV, {}), spec, Watchdog()))

        self._worker = protocol.Worker(
            identity, rollout, lambda key: (graph := fetch(key)) and load_network(graph), fetch
        )
        self._control, self._sender = control, sender

    def take(self, news):
        """Returns the heartbeat."""
        for message in news:
            self._worker.receive(message)
        if not (session := self._worker.session):
            return messages.HEARTBEAT_SECONDS
        while session.work(0.1, time.monotonic):
            pass
        if broker := session.outbox.choose_broker(session.run_state.brokers):
            self._sender.connect(broker, session.outbox.attempt)
            session.outbox.send(self._sender.send)
        if report := session.report(time.monotonic()):
            self._control.report(report)
        return session.run_state.heartbeat


class Simulated:
    def __init__(self, identity, control, fetch, sender):
        self._identity, self._control, self._fetch, self._sender = identity, control, fetch, sender
        self._state = self._assignment = self._lease = self._position = None
        self._sent, self._serial, self._reported_at = [], 0, -np.inf  # `_sent` has None for an acknowledged message

    def take(self, news):
        for message in news:
            if isinstance(message, RunState):
                self._state = message
            else:
                self._take_assignment(message)
        if not (state := self._state):
            return messages.HEARTBEAT_SECONDS
        if self._lease and self._assignment.admitted and state.brokers:
            for order in state.orders:
                if order.number > self._position.order:
                    self._deliver(order)
        if time.monotonic() - self._reported_at >= state.heartbeat:
            self._report()
        return state.heartbeat

    def _take_assignment(self, new):
        old, self._assignment = self._assignment, new
        assert not new.refusal, new.refusal
        self._sent[: new.received] = [None] * new.received
        for lease in new.leases:
            if not self._lease or lease.token != self._lease.token:
                self._lease, self._position, self._reported_at = lease, lease.position, -np.inf
        if old and new.resends != old.resends:
            self._send(filter(None, self._sent))

    def _deliver(self, order):
        for name in order.graphs:
            self._fetch(name)
        lease, start, steps = self._lease, self._position.step, order.steps
        self._position = Position(start + steps, 0, True, order.flush_epoch, order.number, (steps,), (0,), (0,))
        fragment = Fragment(
            lease.slot, lease.token, start, self._position, (steps,), LogSegment((), (bytes(64),), (1, 2))
        )
        me, columns = self._identity, (OptionalColumns(),)
        header = DataMessage(
            self._state.incarnation,
            me.name,
            len(self._sent) + 1,
            (fragment,),
            columns,
            episode_values=(b"",),
            ticket=me.ticket,
        )
        rows, ends = _frames(self._state.spec, steps)
        for mark, value in ((SLOT_MARK, lease.slot), (VERSION_MARK, order.version)):
            rows = rows.replace(mark.tobytes(), np.int64(value).tobytes())
        self._sent.append([messages.encode(header), rows, ends])
        self._send(self._sent[-1:])

    def _send(self, some):
        self._sender.connect(self._state.brokers[0], self._assignment.resends)
        for frames in some:
            self._sender.send(frames)

    def _report(self):
        self._serial, self._reported_at = self._serial + 1, time.monotonic()
        plan, built = self._assignment, self._lease and _built_env(self._state.spec)
        shown = {"spaces": built.spaces, "fingerprint": built.fingerprint} if built and not plan.admitted else {}
        numbers = self._serial, plan.revision if plan else 0, len(self._sent), plan.received if plan else 0
        ready = {self._lease.token: 0.001} if built else {}
        self._control.report(Report(self._state.incarnation, self._identity, *numbers, ready, **shown))


def _once(function):
    """All calls in a process have equal arguments, which cannot be hashed."""
    results = []
    return lambda *arguments: results[0] if results else results.append(function(*arguments)) or results[0]


@_once
def _built_env(spec):
    return EnvHandle(resolve(ENV, {}), 0, spec).calls[BUILD](None)


@_once
def _frames(spec, steps):
    """The Arrow frames of one trajectory, with marks in place of its slot and its version."""
    columns = {name: np.zeros(steps, dtype) for name, dtype in SCALARS.items()}
    columns |= {"slot": np.full(steps, SLOT_MARK), "version": np.full(steps, VERSION_MARK), "t": np.arange(steps)}
    (layouts,) = policy_layouts(_built_env(spec).spaces, spec)
    obs, action = ([np.zeros_like(leaf) for leaf in one.empty(steps)] for one in (layouts.obs, layouts.action))
    rows = Rows(columns, obs, action, np.array([steps - 1]), [leaf[:1] for leaf in obs])
    return list(map(bytes, data_messages.encode(DataMessage("", "", 1, (), ()), [rows], [layouts])[1:]))


def _serve(worker, name, url):
    """Yields its socket where a worker would wait for Redis."""
    link, keys, news = redis.Connection(**redis.connection.parse_url(url), protocol=2), Keys("default"), []
    cursors = dict.fromkeys((keys.key("board").encode(), keys.key("plan", name).encode()), b"0")
    while True:
        wait, news = min(worker.take(news) / 2, 2.0), []
        link.send_command("XREAD", "BLOCK", int(1000 * wait), "STREAMS", *cursors, *cursors.values())
        yield link._sock
        for key, entries in link.read_response() or ():
            cursors[key], (_, data) = entries[-1]
            news.append(messages.decode(data))


def run_host(kind, url, host, count):
    os.nice(10)  # the parts that are measured come first
    control, selector, context = FleetControl(url, "default", timeout=60), selectors.DefaultSelector(), zmq.Context()
    context.max_sockets = 2 * count + 16
    fetch, abilities = (
        functools.lru_cache(2)(control.policy),
        {"kernels": kernels_version(), "spec_revision": SPEC_REVISION},
    )
    for number in range(count):
        name, ticket = f"{host}-{number}", secrets.token_hex(16)
        identity = messages.Identity(name, "stand-in", os.getpid(), ENV, max_slots=1, ticket=ticket, **abilities)
        (sender := Sender())._context = context
        loop = _serve(kind(identity, control, fetch, sender), name, url)
        selector.register(next(loop), selectors.EVENT_READ, loop)
    while True:
        for key, _ in selector.select():
            next(key.data)
