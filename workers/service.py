"""A worker process: it joins the worker's protocol to Redis, ZeroMQ and signals."""

import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rollmq.brokers.control.redis_connection import RedisDown
from rollmq.brokers.control.redis_messaging import FleetControl
from rollmq.brokers.data.sender import Sender
from rollmq.brokers.system import is_orphan
from rollmq.native import kernels_version
from rollmq.schemas.errors import Timeout
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.policy_file import TORCH_PREFIX, Network
from rollmq.schemas.wire.messages import HEARTBEAT_SECONDS, Identity, RunState
from rollmq.schemas.wire.run_spec import SPEC_REVISION, RunSpec
from rollmq.schemas.wire.step_messages import STEP_PROTOCOL
from rollmq.workers.envs.pools import InlinePool, Pool, ThreadPool
from rollmq.workers.envs.subprocess_pool import ProcessPool
from rollmq.workers.fragment_source import FragmentSource
from rollmq.workers.inference import policy_disk_cache
from rollmq.workers.inference.loading import load_network
from rollmq.workers.memory_gauge import WorkerMemory
from rollmq.workers.protocol import OrderSession, Session, StepSession, Worker
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.stepping.server import StepServer
from rollmq.workers.supervision.launch_spec import DONE, RELOAD, Launch
from rollmq.workers.supervision.process_tree import new_tag
from rollmq.workers.supervision.stop_signal import StopRequest
from rollmq.workers.supervision.watchdog import Watchdog
from rollmq.workers.user_code.shared_state import StateWatch
from rollmq.workers.user_code.side_by_side import try_copies

log = logging.getLogger("rollmq")

LISTEN_SECONDS = 0.1  # while it steps
STREAM_LISTEN_SECONDS = 0.02
POOL_WAIT_SECONDS = 0.02  # for an env in another thread or process, whose result ends it at once
EVALUATION_WAIT_SECONDS = 60.0  # for a silent learner, after which an evaluation's envs are given up


class Stop(BaseException):
    """Raised when the time for draining is over."""


class Reload(BaseException):
    """Raised when a run needs a fresh process."""


class Wake(BaseException):
    """Raised by a signal, to end a blocking read."""


class Service:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._parent = launch, os.getppid()
        self._watchdog = Watchdog(launch.watchdog_fd)
        self._factory = launch.env.factory() if launch.env else None
        self._control = FleetControl(launch.redis, launch.run)
        self._sender = Sender(launch.keys, launch.learner_address)
        self._gateway, ports = None, launch.gateway_ports.addresses if launch.gateway_ports else ()
        if launch.gateway_ports:
            from rollmq.workers.gateway.source import GatewaySource  # other workers have no use for asyncio

            self._gateway = GatewaySource(launch.gateway_ports, self._factory)
        host, env_id = socket.gethostname(), self._factory.env_id if self._factory else ""
        identity = Identity(
            name=launch.name,
            host=host,
            pid=os.getpid(),
            env_id=env_id,
            max_slots=launch.max_slots,
            parent=launch.parent,
            ports=ports,
            restarts=launch.restarts,
            kernels=kernels_version(),
            spec_revision=SPEC_REVISION,
            wrappers=launch.env.wrappers if launch.env else (),
            pair=launch.pair,
            step_protocol=STEP_PROTOCOL,
            ticket=secrets.token_hex(16),
        )
        self._worker = Worker(identity, self._make_source, self._fetch, self._fetch_tasks)
        self._memory = WorkerMemory(os.getpid())
        self._deserialise: Callable[[bytes], Network] | None = None
        self._clock = PausableClock(time.monotonic())
        self._heard_at = self._listened_at = self._logged_at = self._redis_rests_until = 0.0
        self._revision: tuple[str, int] | None = None
        self._blocked_on_redis = self._run_closed = self._has_joined = False
        self._role, self._redis_problem = "Gateway" if launch.gateway_ports else "Worker", ""

    def serve(self) -> int:
        """Returns the exit status, which is 0 if it was told to stop."""
        # An env call gets time to return, so that its step is kept and its env is in a state to be closed.
        stop = StopRequest(self._launch.drain, self._wake, _stop_now)
        stop.listen()
        try:
            with contextlib.suppress(Stop):
                while not stop.made and not is_orphan(self._parent):
                    if not self._keep_waiting():
                        return DONE
                    with contextlib.suppress(Wake):
                        self._work_and_listen()
                self._drain()
            return 0
        except Reload:
            return RELOAD
        finally:
            stop.cancel()
            self._leave()
            self._sender.close()

    def _wake(self) -> None:
        if self._blocked_on_redis:
            raise Wake

    def _drain(self) -> None:
        """Delivers every step that was made, unless the learner or Redis is gone, or the time runs out."""
        with contextlib.suppress(RedisDown):
            while (session := self._worker.session) and not session.drain():
                self._send(session)
                if (report := session.report(time.monotonic(), urgent=True)) and not self._control.report(report):
                    return
                with contextlib.suppress(Wake):  # an orphan begins to drain before any signal comes
                    self._listen(0.05)

    def _make_source(self, spec: RunSpec) -> FragmentSource | StepServer:
        if self._factory and not (self._gateway or self._launch.parent):
            # Its modules may hold what the last run left in them, or data from files that have changed.
            if self._has_joined or self._factory.code.files.edited():
                raise Reload
            self._has_joined = True
        log.info("%s %s joins run %r", self._role, self._launch.name, self._launch.run)
        self._watchdog.timeout = spec.step_timeout
        if self._gateway:
            return self._gateway.join(spec)
        assert self._launch.env and self._factory
        # Now, because once it holds leases it may not be silent for as long as torch and a GPU take to start.
        self._deserialise = self._launch.policy.deserialiser(spec.worker_device) if spec.worker_device else None
        if self._launch.policy.name and not (spec.worker_device or self._launch.parent):
            log.warning("Ignoring --policy: the run has no --worker-device, so its policy comes as ONNX")
        pool: Pool
        if spec.concurrency == "processes":
            pool = ProcessPool(self._launch.env, spec, self._watchdog, new_tag("envs"))
        else:
            trial = partial(try_copies, self._factory, replace(spec, stepped=False), self._watchdog)
            watch = StateWatch(self._factory, spec, trial)
            kind = ThreadPool if spec.concurrency == "threads" else InlinePool
            pool = kind(self._factory, spec, self._watchdog, watch)
        return StepServer(spec, pool) if spec.stepped else Rollout(spec, pool, self._launch.journal_prefix)

    def _fetch(self, name: str) -> Network | None:
        with self._watchdog.loading_policy():
            if (graph := self._graph(name)) is None:
                return None
            in_torch = self._deserialise if graph.startswith(TORCH_PREFIX) else None
            network = (in_torch or load_network)(graph)
        self._memory.note_policy(time.monotonic())
        return network

    def _fetch_tasks(self, name: str) -> bytes | None:
        with self._watchdog.loading_policy():
            return self._graph(name)

    def _graph(self, name: str) -> bytes | None:
        with contextlib.suppress(RedisDown):
            if not (self._launch.policy_cache and (session := self._worker.session)):
                return self._control.policy(name)
            folder = Path(self._launch.policy_cache)
            policy_disk_cache.prune(folder, [graph for order in session.run_state.orders for graph in order.stored])
            return policy_disk_cache.fetch(folder, name, self._control.policy)
        return None

    def _send(self, session: Session) -> None:
        if broker := session.outbox.choose_broker(session.run_state.brokers):
            self._sender.connect(broker, session.outbox.attempt, session.run_state.broker_keys.get(broker, ""))
            session.outbox.send(self._sender.send)

    @property
    def _heartbeat(self) -> float:
        return self._worker.session.run_state.heartbeat if self._worker.session else HEARTBEAT_SECONDS

    @property
    def _idle_seconds(self) -> float:
        """A gateway's server cannot end a wait for Redis, so that is short while the learner waits for a client."""
        return STREAM_LISTEN_SECONDS if self._gateway and self._gateway.awaited else min(self._heartbeat / 2, 2.0)

    def _work_and_listen(self) -> None:
        session, seconds, worked = self._worker.session, LISTEN_SECONDS, False
        if isinstance(session, OrderSession):
            seconds = STREAM_LISTEN_SECONDS if session.streaming else LISTEN_SECONDS
            self._tell_gateway(session)
            worked = session.work(seconds, time.monotonic)
            self._tell_gateway(session)
            self._send(session)
        elif isinstance(session, StepSession):
            requests = session.requests
            worked, seconds = self._answer_requests(session), 0.0
            if session.requests != requests:
                self._heard_at = self._clock.now
                if time.monotonic() < self._redis_rests_until:
                    return
        started = time.monotonic()
        if session:
            session.memory = self._memory.read(session.leases.build_seconds, session.leases.building, started)
        try:
            if session and (report := session.report(time.monotonic())):
                self._control.report(report)
            if not worked or time.monotonic() - self._listened_at >= seconds:
                self._listen(0 if worked else self._idle_seconds)
            self._redis_problem = ""
        except RedisDown as error:
            self._redis_problem = f" (Redis does not answer: {error})"
            self._control.reread()
            time.sleep(0 if worked else 0.1)
            # Steps need no Redis, so one that hangs may take only a small part of their time.
            self._redis_rests_until = time.monotonic() + 10 * (time.monotonic() - started)

    def _tell_gateway(self, session: Session) -> None:
        if self._gateway:
            self._gateway.follow(session.run_state.incarnation, session.outbox, session.awaited_clients)

    def _answer_requests(self, session: StepSession) -> bool:
        """For a while, or until the learner should hear of a build or a failure. False if it holds no env."""
        server, sender, run_state = session.server, self._sender, session.run_state
        name = session.identity.routing_id
        if own := self._launch.learner_address:
            sender.connect(own, 0, name=name)
        elif relay := session.outbox.choose_broker(run_state.brokers):
            sender.connect(relay, session.outbox.attempt, run_state.broker_keys.get(relay, ""), name)
        news, deadline = (server.building, len(server.failures)), time.monotonic() + LISTEN_SECONDS
        while (holds_envs := server.building or bool(server.build_seconds)) or server.answering:
            if (left := deadline - time.monotonic()) <= 0 or news != (server.building, len(server.failures)):
                break
            data = None if server.answering else sender.receive(0.0 if server.building else left)
            if reply := (data and session.take(data)) or session.work(POOL_WAIT_SECONDS, time.monotonic):
                sender.send([reply])
        if holds_envs and not (server.answering or server.building):
            server.inspect()
        return holds_envs

    def _listen(self, wait: float) -> None:
        self._blocked_on_redis = True
        try:
            messages = self._control.read(self._launch.name, wait)
        finally:
            self._blocked_on_redis, self._listened_at = False, time.monotonic()
        for message in messages:
            if self._launch.parent not in ("", message.incarnation):
                continue
            if isinstance(message, RunState):
                if self._revision != (revision := (message.incarnation, message.revision)):
                    self._revision, self._heard_at, self._run_closed = revision, self._clock.now, message.closed
                if message.closed:
                    self._leave()
                    continue
            self._worker.receive(message)
            if self._gateway and isinstance(message, RunState):
                self._gateway.leases.spaces = self._gateway.leases.spaces or message.spaces
        self._watchdog.evaluates = bool(self._worker.session and self._worker.session.evaluates)

    def _keep_waiting(self) -> bool:
        now = self._clock.advance(time.monotonic())
        silence, run = now - self._heard_at, self._launch.run
        if overdue := silence > 5 * self._heartbeat:
            self._control.reread()
        if self._launch.evaluates and (self._run_closed or silence >= EVALUATION_WAIT_SECONDS):
            return False  # its supervisor starts another when a learner asks for one
        if silence >= self._launch.wait and not self._launch.evaluates:
            if self._run_closed:
                return False
            raise Timeout(
                f"No learner came for run {run!r} in {silence:.0f} s{self._redis_problem}. "
                "Start `rollmq train` with the same --redis and --run, or raise --wait."
            )
        if overdue and (self._logged_at <= self._heard_at or now - self._logged_at > 30):
            self._logged_at = now
            log.info(
                "%s %s is waiting for a learner on run %r%s", self._role, self._launch.name, run, self._redis_problem
            )
        return True

    def _leave(self) -> None:
        if session := self._worker.session:
            with contextlib.suppress(RedisDown):
                if report := session.report(time.monotonic(), leaving=True):
                    self._control.report(report)
            self._worker.end()


def _stop_now() -> None:
    raise Stop
