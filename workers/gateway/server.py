"""The gateway's TCP server. One thread serves all clients, in turns that are short whatever a client sends."""

import asyncio
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rollmq.brokers.security.listeners import is_loopback_ip
from rollmq.brokers.system import WINDOWS
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.workers.gateway.connection import Connection
from rollmq.workers.gateway.conversation import Conversation, SessionOver, Shared, Wait
from rollmq.workers.gateway.episode_tracker import EpisodeTracker
from rollmq.workers.gateway.sessions import Sessions

log = logging.getLogger("rollmq")

MAX_CONNECTIONS = 256 if WINDOWS else 512  # `select` takes 512 sockets there, and raises beyond that
TURN_SECONDS = 0.001
TICK_SECONDS = 0.1


class Ports(NamedTuple):
    native: socket.socket | None
    rllink: socket.socket | None
    tls: ssl.SSLContext | None = None  # of the native one
    insecure: bool = False


class _Job(NamedTuple):
    """A request that is being answered. It outlives its connection, since the client will ask again."""

    connection: Connection
    steps: Iterator[Wait]


class GatewayServer:
    """`lock` guards the tracker. `paused` says whether, with that many more rows, clients must wait for the learner."""

    def __init__(self, ports: Ports, paused: Callable[[int], bool]) -> None:
        self.lock, self._ports, self._paused = threading.Lock(), ports, paused
        self.on_rows: Callable[[], None] = lambda: None
        self.now, self.scratch = 0.0, memoryview(bytearray(1 << 16))
        self._shared: Shared | None = None
        self._connections: set[Connection] = set()
        self._waiting: dict[Wait, list[_Job]] = {wait: [] for wait in Wait}
        self._warned_at = 0.0
        self._loop = asyncio.SelectorEventLoop()  # on Windows, a listener cannot join a second completion port
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._run(),), daemon=True)
        self._thread.start()

    # From the worker's thread.

    def use(self, tracker: EpisodeTracker | None) -> None:
        """To clients, another tracker is another gateway."""
        self._loop.call_soon_threadsafe(self._switch, tracker)

    def wake(self) -> None:
        self._loop.call_soon_threadsafe(self._resume, Wait.CHANGE)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    # On its own.

    async def _run(self) -> None:
        for listener, rllink, tls in ((self._ports.native, False, self._ports.tls), (self._ports.rllink, True, None)):
            if listener:
                await self._loop.create_server(partial(Connection, self, rllink, tls), sock=listener, backlog=100)
                listener.listen(1024)  # more may wait than asyncio accepts at once
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.now += TICK_SECONDS
            with self.lock:
                if self._shared and not self._paused(0):  # nothing expires while clients are made to wait
                    self._shared.sessions.tracker.advance(TICK_SECONDS)
            for connection in list(self._connections):
                connection.check_deadline()
            self._resume(Wait.CHANGE)

    def _switch(self, tracker: EpisodeTracker | None) -> None:
        self._shared = Shared(Sessions(tracker), self._paused) if tracker else None
        self._waiting = {wait: [] for wait in Wait}
        for connection in list(self._connections):
            if connection.conversation:
                connection.abort()
            else:
                self._converse(connection)

    def opened(self, connection: Connection) -> None:
        self._connections.add(connection)
        if len(self._connections) > MAX_CONNECTIONS:
            connection.refuse(ProtocolError(f"this gateway has its {MAX_CONNECTIONS} connections. Add another gateway"))
        self._converse(connection)

    def _converse(self, connection: Connection) -> None:
        if self._shared:
            is_local = not connection.host or is_loopback_ip(connection.host)
            exposed = not (self._ports.tls or self._ports.insecure or is_local)
            connection.conversation = Conversation(
                self._shared, connection.send, connection.host, connection.rllink, exposed
            )
            connection.go_on()

    def closed(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if connection.conversation:
            with self.lock:
                connection.conversation.close()

    def warn(self, error: Error) -> None:
        if time.monotonic() - self._warned_at > 1:  # Ray's client shows no reason
            self._warned_at = time.monotonic()
            log.warning("Refused an external simulator: %s", error)

    def handle(self, connection: Connection, body: bytes) -> None:
        assert connection.conversation
        self._work(_Job(connection, connection.conversation.answer(body)))

    def _work(self, job: _Job) -> None:
        """For one turn."""
        try:
            with self.lock:
                until = time.perf_counter() + TURN_SECONDS
                while (wait := next(job.steps, None)) is Wait.TURN and time.perf_counter() < until:
                    pass
                self.on_rows()
        except Error as error:
            job.connection.refuse(error)
        except Exception as error:  # whatever it is, the other clients are still served
            if not isinstance(error, SessionOver):
                log.exception("The gateway failed on a client's request")
            job.connection.abort()
        else:
            if wait is None:
                job.connection.done()
                return
            if not self._waiting[wait] and wait is not Wait.CHANGE:
                self._loop.call_soon(self._resume, wait)  # after all others who are ready now
            self._waiting[wait].append(job)

    def _resume(self, wait: Wait) -> None:
        jobs, self._waiting[wait] = self._waiting[wait], []
        if wait is Wait.ACTIONS and (shared := self._shared):
            pending, shared.pending = shared.pending, []
            with self.lock:
                shared.sessions.tracker.answer(pending)
        for job in jobs:
            self._work(job)
