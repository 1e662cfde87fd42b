"""A worker process: the protocol, joined to Redis, ZeroMQ and signals."""

import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollmq.brokers.connection import RedisDown
from rollmq.brokers.control import FleetEnd
from rollmq.brokers.sockets import Sender
from rollmq.schemas.clock import Watch
from rollmq.schemas.errors import Timeout
from rollmq.schemas.graphs import PACKED, Network, OnnxNetwork
from rollmq.schemas.messages import BEAT_SECONDS, Board, Identity, RunSpec
from rollmq.workers import shelf
from rollmq.workers.launch import Launch
from rollmq.workers.pools import InlinePool, Pool, ThreadPool
from rollmq.workers.processes import new_tag
from rollmq.workers.protocol import Session, Source, Worker
from rollmq.workers.pulse import Pulse
from rollmq.workers.remote import ProcessPool
from rollmq.workers.rollout import Rollout

log = logging.getLogger("rollmq")

LISTEN_SECONDS = 0.1  # while it steps
STREAM_LISTEN_SECONDS = 0.02


class Stop(BaseException):
    pass


class Wake(BaseException):
    pass


class Service:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._parent = launch, os.getppid()
        self._pulse = Pulse(launch.pulse_fd)
        self._factory = launch.env.factory() if launch.env else None
        self._control, self._sender = FleetEnd(launch.redis, launch.run), Sender(launch.keys)
        self._outlet, ports = None, launch.doors.ports if launch.doors else ()
        if launch.doors:
            from rollmq.workers.gateway.outlet import Outlet  # other workers have no use for asyncio

            self._outlet = Outlet(launch.doors, self._factory)
        host, env_id = socket.gethostname(), self._factory.env_id if self._factory else ""
        identity = Identity(
            launch.name, host, os.getpid(), env_id, launch.max_slots, launch.parent, ports, launch.restarts
        )
        self._worker = Worker(identity, self._rollout, self._fetch)
        self._unpack: Callable[[bytes], Network] | None = None
        self._watch = Watch(time.monotonic())
        self._heard = self._listened = self._told = 0.0
        self._revision: tuple[str, int] | None = None
        self._stopping = self._resting = self._released = False
        self._role, self._trouble = "Gateway" if launch.doors else "Worker", ""

    def serve(self) -> bool:
        """Returns on SIGTERM (false), or when no learner has come since the last one finished (true)."""
        signal.signal(signal.SIGTERM, self._stop_soon)
        signal.signal(signal.SIGINT, self._stop_soon)
        try:
            with contextlib.suppress(Stop):
                while not self._stopping and os.getppid() == self._parent:
                    if not self._patient():
                        return True
                    with contextlib.suppress(Wake):
                        self._turn()
                self._drain()
            return False
        finally:
            self._resting = False
            signal.alarm(0)
            self._stopping = True
            self._leave()
            self._sender.close()

    def _stop_soon(self, *_: Any) -> None:
        """An env call gets time to return, so that its step is kept and its env is in a state to be closed."""
        if not self._stopping:
            self._stopping = True
            signal.signal(signal.SIGALRM, _stop_now)
            signal.setitimer(signal.ITIMER_REAL, self._launch.drain)
            if self._resting:
                raise Wake

    def _drain(self) -> None:
        """Delivers every step that was made, unless the learner or Redis is gone, or the alarm comes first."""
        with contextlib.suppress(RedisDown):
            while (session := self._worker.session) and not session.drain():
                self._send(session)
                if (report := session.report(time.monotonic(), urgent=True)) and not self._control.report(report):
                    return
                self._listen(0.05)

    def _rollout(self, spec: RunSpec) -> Source:
        log.info("%s %s joins run %r", self._role, self._launch.name, self._launch.run)
        self._pulse.timeout = spec.step_timeout
        if self._outlet:
            return self._outlet.join(spec)
        assert self._launch.env and self._factory
        # Now, because once it holds leases it may not be silent for as long as torch and a GPU take to start.
        self._unpack = self._launch.policy.unpacker(spec.worker_device) if spec.worker_device else None
        pool: Pool
        if spec.concurrency == "processes":
            pool = ProcessPool(self._launch.env, spec, self._pulse, new_tag("envs"))
        else:
            pool = (ThreadPool if spec.concurrency == "threads" else InlinePool)(self._factory, spec, self._pulse)
        return Rollout(spec, pool)

    def _fetch(self, name: str) -> Network | None:
        if (graph := self._graph(name)) is None:
            return None
        return self._unpack(graph) if self._unpack and graph.startswith(PACKED) else OnnxNetwork(graph)

    def _graph(self, name: str) -> bytes | None:
        with contextlib.suppress(RedisDown):
            if not (self._launch.shelf and (session := self._worker.session)):
                return self._control.policy(name)
            folder = Path(self._launch.shelf)
            shelf.tidy(folder, [graph for order in session.board.orders for graph in order.graphs])
            return shelf.fetch(folder, name, self._control.policy)
        return None

    def _send(self, session: Session) -> None:
        if broker := session.broker:
            self._sender.aim(broker, session.attempt, session.board.broker_keys.get(broker, ""))
            session.send(self._sender.send)

    @property
    def _beat(self) -> float:
        return self._worker.session.board.beat if self._worker.session else BEAT_SECONDS

    def _turn(self) -> None:
        session = self._worker.session
        stint = STREAM_LISTEN_SECONDS if session and session.streaming else LISTEN_SECONDS
        worked = session is not None and session.work(stint, time.monotonic)
        if session:
            self._send(session)
        try:
            if session and (report := session.report(time.monotonic())):
                self._control.report(report)
            if not worked or time.monotonic() - self._listened >= stint:
                self._listen(0 if worked else min(self._beat / 2, 2.0))
            self._trouble = ""
        except RedisDown as error:
            self._trouble = f" (Redis does not answer: {error})"
            self._control.reread()
            time.sleep(0 if worked else 0.1)

    def _listen(self, wait: float) -> None:
        self._resting = True
        try:
            messages = self._control.read(self._launch.name, wait)
        finally:
            self._resting, self._listened = False, time.monotonic()
        for message in messages:
            if self._launch.parent not in ("", message.incarnation):
                continue
            if isinstance(message, Board):
                if self._revision != (revision := (message.incarnation, message.revision)):
                    self._revision, self._heard, self._released = revision, self._watch.now, message.closed
                if message.closed:
                    self._leave()
                    continue
            self._worker.receive(message)
            if self._outlet and isinstance(message, Board):
                self._outlet.spaces = self._outlet.spaces or message.spaces

    def _patient(self) -> bool:
        now = self._watch.advance(time.monotonic())
        silence, run = now - self._heard, self._launch.run
        if overdue := silence > 5 * self._beat:
            self._control.reread()
        if silence >= self._launch.wait:
            if self._released:
                return False
            raise Timeout(
                f"No learner came for run {run!r} in {silence:.0f} s{self._trouble}. "
                "Start `rollmq train` with the same --redis and --run, or raise --wait."
            )
        if overdue and (self._told <= self._heard or now - self._told > 30):
            self._told = now
            log.info("%s %s is waiting for a learner on run %r%s", self._role, self._launch.name, run, self._trouble)
        return True

    def _leave(self) -> None:
        if session := self._worker.session:
            with contextlib.suppress(RedisDown):
                if farewell := session.report(time.monotonic(), leaving=True):
                    self._control.report(farewell)
            self._worker.end()


def _stop_now(*_: Any) -> None:
    raise Stop
