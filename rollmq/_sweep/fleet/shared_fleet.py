"""A sweep's end of a fleet. It holds the run's name, deals out the workers, and passes each row on to its trial.

A broker hands its messages to all its learners in turn, so the sweep is its only learner, and each trial's broker.
"""

import contextlib
import logging
import secrets
import socket
import threading
import time
from pathlib import Path

import zmq
from msgspec.structs import replace

from rollmq._config.redis_access import redis_access
from rollmq._sweep.fleet.shares import Dealer
from rollmq.brokers.control.redis_connection import RedisDown, reach
from rollmq.brokers.control.redis_messaging import FleetControl, SweepControl
from rollmq.brokers.control.redis_url import redact
from rollmq.brokers.data.receiver import Receiver
from rollmq.brokers.data.sockets import open_socket, validation_error
from rollmq.brokers.security.senders import overreach
from rollmq.learner.collection.control_link import Endpoint
from rollmq.learner.collection.fleet.membership import BROKER_TIMEOUT
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.settings import EnvSettings
from rollmq.schemas.wire.data_messages import Frames, decode_header
from rollmq.schemas.wire.messages import Broker
from rollmq.schemas.wire.sweep_messages import Offer, lane_name
from rollmq.schemas.wire.wrapper_calls import wrapper_words

log = logging.getLogger("rollmq")

EXCHANGE_SECONDS = 0.1
QUEUE_MESSAGES = 4096  # for each lane; a trial asks again for what a full queue has dropped


class SharedFleet:
    def __init__(self, settings: EnvSettings, env: str | None, lanes: int, envs: int, private_folder: Path) -> None:
        url, self._keys = redis_access(settings, "learner")
        reach(url, settings.connect_timeout)
        self._endpoint = Endpoint(settings.redis or "", url, settings.run, self._keys)
        self._worker_command = self._endpoint.command("worker", env or "ENV", *wrapper_words(settings.wrappers))
        self._needed = env is None or settings.workers == 0
        self._dealer = Dealer(lanes, envs, settings.worker_timeout)
        self._addresses = [f"ipc://{private_folder}/lane-{lane}" for lane in range(lanes)]
        self._trials = [FleetControl(url, lane_name(settings.run, lane)) for lane in range(lanes)]
        self._brokers: dict[Broker, float] = {}  # with the time at which each was last heard
        self._lanes: dict[str, int] = {}  # by a trial's incarnation, which its evaluation shares
        self._ignored: set[str] = set()
        # The thread replaces each of these whole.
        self._lacks = [self._lack(lane, "") for lane in range(lanes)]
        self._error: Error | None = None
        self._closing = threading.Event()

        self._control = SweepControl(url, settings.run, secrets.token_hex(8))
        self._control.claim(settings.connect_timeout)
        self._thread = threading.Thread(target=self._run, name="rollmq-fleet", daemon=True)
        self._thread.start()

    def lacks(self, lane: int) -> str:
        """What a trial would wait for in this lane, if anything."""
        if self._error:
            raise self._error
        return self._lacks[lane]

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        for control in self._trials:
            control.close()
        with contextlib.suppress(Error):
            self._control.close()

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                stack.callback((context := zmq.Context()).destroy)
                outlets = [open_socket(context, zmq.PUSH) for _ in self._addresses]
                for outlet, address in zip(outlets, self._addresses, strict=True):
                    outlet.hwm = QUEUE_MESSAGES
                    outlet.bind(address)
                never_readable, _ = map(stack.enter_context, socket.socketpair())
                receiver = stack.enter_context(contextlib.closing(Receiver(never_readable.fileno(), self._keys)))
                self._serve(receiver, outlets)
        except Exception as error:
            self._error = error if isinstance(error, Error) else Error(f"Sharing the fleet failed: {error!r}")

    def _serve(self, receiver: Receiver, outlets: list[zmq.Socket]) -> None:
        clock, due, outage = PausableClock(time.monotonic()), 0.0, ""
        while not self._closing.is_set():
            if frames := receiver.receive(max(due - time.monotonic(), 0.0)):
                self._pass_on(frames, outlets)
            if time.monotonic() >= due:
                try:
                    self._exchange(receiver, clock.advance(time.monotonic(), running=not outage))
                    outage = ""
                except RedisDown as error:
                    outage = f"Redis at {redact(self._endpoint.url)}: {error}"
                self._lacks = [self._lack(lane, outage) for lane in range(len(outlets))]
                due = time.monotonic() + EXCHANGE_SECONDS

    def _exchange(self, receiver: Receiver, now: float) -> None:
        for sender, message in self._control.share(self._dealer.shares):
            if problem := overreach(sender, message):
                self._ignore(problem)
            elif isinstance(message, Offer):
                self._dealer.hear(message, now)
            elif problem := validation_error(message.back, message.key, self._keys):
                self._ignore(problem)
            else:
                self._brokers[message] = now
                for trial, address in zip(self._trials, self._addresses, strict=True):
                    trial.report(replace(message, back=address))
        self._dealer.expire(now)
        self._brokers = {broker: at for broker, at in self._brokers.items() if now - at <= BROKER_TIMEOUT}
        try:
            receiver.connect({broker.back: broker.key for broker in self._brokers})
        except ProtocolError as error:
            self._ignore(str(error))

    def _pass_on(self, frames: Frames, outlets: list[zmq.Socket]) -> None:
        try:
            if (lane := self._lane_of(decode_header(frames).incarnation)) is not None:
                outlets[lane].send_multipart(frames, zmq.NOBLOCK, copy=False)
        except ProtocolError as error:
            self._ignore(str(error))
        except (zmq.Again, RedisDown):
            pass  # the trial asks for it again

    def _lane_of(self, incarnation: str) -> int | None:
        if incarnation not in self._lanes:
            self._lanes |= {holder: lane for lane, trial in enumerate(self._trials) if (holder := trial.holder())}
        return self._lanes.get(incarnation)

    def _lack(self, lane: int, outage: str) -> str:
        if outage:
            return outage
        if not self._needed:
            return ""
        if not self._dealer.is_served(lane):
            return f"workers with room for a trial's envs. Add some with: {self._worker_command}"
        return "" if self._brokers else f"a broker. Start one with: {self._endpoint.command('broker')}"

    def _ignore(self, problem: str) -> None:
        if problem not in self._ignored and len(self._ignored) < 100:
            self._ignored.add(problem)
            log.warning("Ignored a peer: %s", problem)
