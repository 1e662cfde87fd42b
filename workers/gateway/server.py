"""The gateway's TCP server. One thread serves all clients, in turns that are short whatever a client sends."""

import asyncio
import base64
import contextlib
import hmac
import logging
import secrets
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollmq.brokers.security.listeners import TOKEN, token
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.spaces.spaces_file import write_spaces
from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.client_protocol import Chunk, Event, Events, GetPolicy, Hello, Request, Result, Rllink
from rollmq.workers.gateway.episode_tracker import EpisodeTracker, PendingAction
from rollmq.workers.gateway.rllink import CheckedChunk, RllinkSession

log = logging.getLogger("rollmq")

MAX_CONNECTIONS = 512
MAX_HELLO_BYTES = 4096
TRANSFER_SECONDS = 30.0  # for a greeting, for the rest of a message that has begun, and for a reply to be read
TURN_SECONDS = 0.001
MAX_REMEMBERED, MAX_REMEMBERED_BYTES = 4096, 64 << 20
TICK_SECONDS = 0.1


@dataclass
class _Connection:
    tracker: EpisodeTracker
    write: Callable[[bytes], None]
    rllink: RllinkSession | None  # on RLlink's port
    client: str = ""


class GatewayServer:
    """`lock` guards the tracker. `paused` says whether, with that many more rows, clients must wait for an update."""

    def __init__(
        self, native: socket.socket | None, rllink: socket.socket | None, paused: Callable[[int], bool]
    ) -> None:
        self.lock, self._paused = threading.Lock(), paused
        self.on_rows: Callable[[], None] = lambda: None
        self._tracker: EpisodeTracker | None = None
        self._name = ""
        self._handlers: set[asyncio.Task] = set()
        self._pending: list[PendingAction] = []
        self._last: OrderedDict[str, tuple[int, asyncio.Task[bytes]]] = OrderedDict()  # each client's last request
        self._remembered = 0
        self._warned_at = 0.0
        self._loop = asyncio.new_event_loop()
        self._changed, self._answered = self._loop.create_future(), self._loop.create_future()
        listeners = [(listener, listener is rllink) for listener in (native, rllink) if listener]
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._run(listeners),), daemon=True)
        self._thread.start()

    # From the worker's thread.

    def use(self, tracker: EpisodeTracker | None) -> None:
        """To clients, another tracker is another gateway."""
        self._loop.call_soon_threadsafe(self._switch, tracker)

    def wake(self) -> None:
        self._loop.call_soon_threadsafe(self._notify)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    # On its own.

    def _switch(self, tracker: EpisodeTracker | None) -> None:
        for task in (*(self._handlers if self._tracker else ()), *(task for _, task in self._last.values())):
            task.cancel()
        self._tracker, self._name, self._pending, self._remembered = tracker, secrets.token_hex(8), [], 0
        self._last.clear()
        self._notify()

    def _notify(self) -> None:
        self._changed.set_result(None)
        self._changed = self._loop.create_future()

    async def _run(self, listeners: list[tuple[socket.socket, bool]]) -> None:
        for listener, rllink in listeners:
            await asyncio.start_server(partial(self._serve, rllink=rllink), sock=listener, backlog=1024)
        while True:
            await asyncio.sleep(TICK_SECONDS)
            with self.lock:
                if self._tracker and not self._paused(0):  # nothing expires while clients are made to wait
                    self._tracker.advance(TICK_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, rllink: bool) -> None:
        task, connection = asyncio.current_task(), None
        assert task
        self._handlers.add(task)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        try:
            if len(self._handlers) > MAX_CONNECTIONS:
                raise ProtocolError(f"this gateway has its {MAX_CONNECTIONS} connections. Add another gateway")
            while not self._tracker:
                await asyncio.shield(self._changed)
            connection = _Connection(self._tracker, writer.write, RllinkSession(self._tracker) if rllink else None)
            await self._converse(connection, reader, writer)
        except Error as error:
            await self._refuse(error, reader, writer)
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        finally:
            self._handlers.discard(task)
            writer.transport.abort()
            if connection and connection.rllink:
                with self.lock:
                    connection.rllink.close()

    async def _converse(
        self, connection: _Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        limit = client_protocol.frame_limit(connection.tracker.spaces)
        while True:
            known = connection.client or connection.rllink
            header = await reader.read(client_protocol.HEADER) if known else b""
            if known and not header:
                return
            try:
                async with asyncio.timeout(TRANSFER_SECONDS):
                    header += await reader.readexactly(client_protocol.HEADER - len(header))
                    body = await reader.readexactly(
                        client_protocol.body_length(header, limit if known else MAX_HELLO_BYTES)
                    )
            except TimeoutError:
                raise ProtocolError(f"a message was not whole after {TRANSFER_SECONDS:g} s") from None
            except asyncio.IncompleteReadError:
                if not header:
                    return
                raise ProtocolError("the connection ended in the middle of a message") from None
            writer.write(await self._reply(connection, client_protocol.parse_request(body)))
            if writer.transport.get_write_buffer_size():
                await asyncio.wait_for(writer.drain(), TRANSFER_SECONDS)
            await asyncio.sleep(0)  # or a client that never stops sending would be served alone

    async def _refuse(self, error: Error, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if time.monotonic() - self._warned_at > 1:  # Ray's client shows no reason
            self._warned_at = time.monotonic()
            log.warning("Refused an external simulator: %s", error)
        writer.write(client_protocol.frame({"type": "ERROR", "message": str(error)}))
        with contextlib.suppress(OSError, asyncio.CancelledError):  # closing on unread data would discard the reason
            writer.write_eof()
            async with asyncio.timeout(1):
                while await reader.read(1 << 16):
                    await asyncio.sleep(TURN_SECONDS)

    async def _reply(self, connection: _Connection, request: Request) -> bytes:
        if isinstance(request, Hello):
            return client_protocol.frame(self._welcome(connection, request))
        if isinstance(request, Rllink):
            if not connection.rllink:
                raise ProtocolError("this port does not speak RLlink. Connect to the one that --rllink opens")
            reply = await self._rllink(connection, connection.rllink, request)
            return client_protocol.frame(reply) if reply else b""
        if not connection.client:
            raise ProtocolError("the first message must be HELLO")
        if isinstance(request, GetPolicy):
            with self.lock:
                version, runners = connection.tracker.order.version, connection.tracker.runners
            graphs = [[base64.b64encode(c.network.data).decode() for c in each if c.network] for each in runners]
            policies = dict(zip(connection.tracker.spec.policies.names, graphs, strict=True))
            return client_protocol.frame({"type": "POLICY", "version": version, "policies": policies})
        return await asyncio.shield(self._once(connection, request))

    def _welcome(self, connection: _Connection, hello: Hello) -> dict[str, Any]:
        if hello.protocol != client_protocol.PROTOCOL:
            raise ProtocolError(
                f"the client speaks protocol {hello.protocol} and this gateway {client_protocol.PROTOCOL}"
            )
        if not connection.rllink and token() and not hmac.compare_digest(hello.token.encode(), token().encode()):
            raise ProtocolError(f"the token is wrong or missing. Give the client the gateway's {TOKEN}")
        connection.client, tracker = hello.client, connection.tracker
        return {
            "type": "WELCOME",
            "gateway": self._name,
            "spaces": write_spaces(tracker.spaces),
            "agent_policies": tracker.spec.agent_policies,
            "episode_timeout": tracker.spec.episode_timeout,
            "max_bytes": client_protocol.frame_limit(tracker.spaces),
        }

    def _once(self, connection: _Connection, request: Events) -> asyncio.Task[bytes]:
        """A request that is sent again, on any connection, gets the answer of its first copy."""
        number, task = self._last.get(connection.client, (-1, None))
        if task and request.number == number:
            return task
        if task and (request.number < number or not task.done()):
            raise ProtocolError(f"request {request.number} is out of turn: the last was {number}")
        self._forget(connection.client)
        task = self._loop.create_task(self._events(connection.tracker, connection.client, request))
        self._last[connection.client] = request.number, task
        while len(self._last) > MAX_REMEMBERED or self._remembered > MAX_REMEMBERED_BYTES:
            self._forget(next(iter(self._last)))
        return task

    def _forget(self, client: str) -> None:
        _, task = self._last.pop(client, (0, None))
        if task and not task.cancel() and not task.cancelled() and not task.exception():
            self._remembered -= len(task.result())

    async def _events(self, tracker: EpisodeTracker, client: str, request: Events) -> bytes:
        results: list[Result] = []
        pending: list[PendingAction] = []
        trains = False

        def enter() -> Iterator[None]:
            nonlocal trains
            for raw in request.events:
                try:
                    event = client_protocol.parse(raw, Event)
                    results.append(tracker.enter(client, event, pending))
                    trains = trains or (
                        isinstance(event, client_protocol.Act) and tracker.find((client, event.episode)).training
                    )
                except Error as error:
                    results.append(Result(error=str(error)))
                yield

        await self._in_turns(enter())
        if trains:
            await self._wait_while_paused()
        for start in range(0, len(pending), 256):
            if not self._pending:
                self._loop.call_soon(self._answer, tracker)  # after all others who are ready now
            self._pending += pending[start : start + 256]
            await asyncio.shield(self._answered)
        reply = client_protocol.frame(
            {"type": "RESULTS", "version": tracker.order.version, "era": tracker.order.flush_epoch, "results": results}
        )
        self._remembered += len(reply)
        return reply

    def _answer(self, tracker: EpisodeTracker) -> None:
        pending, self._pending, answered, self._answered = self._pending, [], self._answered, self._loop.create_future()
        answered.set_result(None)
        with self.lock:
            tracker.answer(pending)

    async def _rllink(self, connection: _Connection, link: RllinkSession, request: Rllink) -> dict[str, Any] | None:
        if request.type in ("PING", "GET_CONFIG"):
            return {"type": "PONG"} if request.type == "PING" else link.config()
        if connection.tracker.order.tasks:
            raise ProtocolError("the run has tasks, and RLlink has no message for them. Use rollmq.Client")
        checked: list[CheckedChunk] = []

        def check() -> Iterator[None]:
            for raw in request.episodes if request.type != "GET_STATE" else ():
                if steps := link.check(client_protocol.parse(raw, Chunk)):
                    checked.append(steps)
                yield

        await self._in_turns(check())
        owed = request.type != "EPISODES"
        with self.lock:
            if owed and not self._paused(sum(len(steps.logps) for steps in checked)):
                connection.write(
                    client_protocol.frame(link.state())
                )  # the client samples on while its steps are entered
                owed = False
        await self._in_turns(turn for steps in checked for turn in link.enter(steps))
        await self._wait_while_paused()
        with self.lock:
            return link.state() if owed else None

    async def _in_turns(self, work: Iterable[None]) -> None:
        steps = iter(work)
        while True:
            with self.lock:
                until = time.monotonic() + TURN_SECONDS
                more = any(time.monotonic() > until for _ in steps)
                self.on_rows()
            if not more:
                return
            await asyncio.sleep(0)

    async def _wait_while_paused(self) -> None:
        while True:
            with self.lock:
                if not self._paused(0):
                    return
            await asyncio.shield(self._changed)
