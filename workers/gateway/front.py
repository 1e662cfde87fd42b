"""The gateway's ports. One thread serves all clients, in turns that are short whatever a client sends."""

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
from typing import Any

from rollmq.brokers.doors import TOKEN, token
from rollmq.schemas import events
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.events import Chunk, Event, Events, GetPolicy, Hello, Request, Result, Rllink
from rollmq.schemas.spacefile import write_spaces
from rollmq.workers.gateway.book import Ask, Book
from rollmq.workers.gateway.rllink import Link, Steps

log = logging.getLogger("rollmq")

MAX_CONNECTIONS = 512
MAX_HELLO_BYTES = 4096
TRANSFER_SECONDS = 30.0  # for a greeting, for the rest of a message that has begun, and for a reply to be read
TURN_SECONDS = 0.001
MAX_REMEMBERED, MAX_REMEMBERED_BYTES = 4096, 64 << 20
TICK_SECONDS = 0.1


@dataclass
class _Connection:
    book: Book
    write: Callable[[bytes], None]
    rllink: Link | None  # on RLlink's port
    client: str = ""


class Front:
    """`lock` guards the book. `paused` says whether, with that many more rows, clients must wait for an update."""

    def __init__(
        self, native: socket.socket | None, rllink: socket.socket | None, paused: Callable[[int], bool]
    ) -> None:
        self.lock, self._paused = threading.Lock(), paused
        self.on_rows: Callable[[], None] = lambda: None
        self._book: Book | None = None
        self._name = ""
        self._handlers: set[asyncio.Task] = set()
        self._asks: list[Ask] = []
        self._last: OrderedDict[str, tuple[int, asyncio.Task[bytes]]] = OrderedDict()  # each client's last request
        self._remembered = 0
        self._complained = 0.0
        self._loop = asyncio.new_event_loop()
        self._changed, self._answered = self._loop.create_future(), self._loop.create_future()
        doors = [(door, door is rllink) for door in (native, rllink) if door]
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._run(doors),), daemon=True)
        self._thread.start()

    # From the worker's thread.

    def take_up(self, book: Book | None) -> None:
        """To clients, another book is another gateway."""
        self._loop.call_soon_threadsafe(self._switch, book)

    def wake(self) -> None:
        self._loop.call_soon_threadsafe(self._notify)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    # On its own.

    def _switch(self, book: Book | None) -> None:
        for task in (*(self._handlers if self._book else ()), *(task for _, task in self._last.values())):
            task.cancel()
        self._book, self._name, self._asks, self._remembered = book, secrets.token_hex(8), [], 0
        self._last.clear()
        self._notify()

    def _notify(self) -> None:
        self._changed.set_result(None)
        self._changed = self._loop.create_future()

    async def _run(self, doors: list[tuple[socket.socket, bool]]) -> None:
        for door, rllink in doors:
            await asyncio.start_server(lambda r, w, rllink=rllink: self._serve(r, w, rllink), sock=door, backlog=1024)  # type: ignore[misc]
        while True:
            await asyncio.sleep(TICK_SECONDS)
            with self.lock:
                if self._book and not self._paused(0):  # nothing expires while clients are made to wait
                    self._book.advance(TICK_SECONDS)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, rllink: bool) -> None:
        task, connection = asyncio.current_task(), None
        assert task
        self._handlers.add(task)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        try:
            if len(self._handlers) > MAX_CONNECTIONS:
                raise ProtocolError(f"this gateway has its {MAX_CONNECTIONS} connections. Add another gateway")
            while not self._book:
                await asyncio.shield(self._changed)
            connection = _Connection(self._book, writer.write, Link(self._book) if rllink else None)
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
        limit = events.frame_limit(connection.book.spaces)
        while True:
            known = connection.client or connection.rllink
            header = await reader.read(events.HEADER) if known else b""
            if known and not header:
                return
            try:
                async with asyncio.timeout(TRANSFER_SECONDS):
                    header += await reader.readexactly(events.HEADER - len(header))
                    body = await reader.readexactly(events.body_length(header, limit if known else MAX_HELLO_BYTES))
            except TimeoutError:
                raise ProtocolError(f"a message was not whole after {TRANSFER_SECONDS:g} s") from None
            except asyncio.IncompleteReadError:
                if not header:
                    return
                raise ProtocolError("the connection ended in the middle of a message") from None
            writer.write(await self._reply(connection, events.parse_request(body)))
            if writer.transport.get_write_buffer_size():
                await asyncio.wait_for(writer.drain(), TRANSFER_SECONDS)
            await asyncio.sleep(0)  # or a client that never stops sending would be served alone

    async def _refuse(self, error: Error, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if time.monotonic() - self._complained > 1:  # Ray's client shows no reason
            self._complained = time.monotonic()
            log.warning("Refused an outside simulator: %s", error)
        writer.write(events.frame({"type": "ERROR", "message": str(error)}))
        with contextlib.suppress(OSError, asyncio.CancelledError):  # closing on unread data would discard the reason
            writer.write_eof()
            async with asyncio.timeout(1):
                while await reader.read(1 << 16):
                    await asyncio.sleep(TURN_SECONDS)

    async def _reply(self, connection: _Connection, request: Request) -> bytes:
        if isinstance(request, Hello):
            return events.frame(self._welcome(connection, request))
        if isinstance(request, Rllink):
            if not connection.rllink:
                raise ProtocolError("this port does not speak RLlink. Connect to the one that --rllink opens")
            reply = await self._rllink(connection, connection.rllink, request)
            return events.frame(reply) if reply else b""
        if not connection.client:
            raise ProtocolError("the first message must be HELLO")
        if isinstance(request, GetPolicy):
            with self.lock:
                version, choosers = connection.book.order.version, connection.book.choosers
            graphs = [[base64.b64encode(c.network.data).decode() for c in each if c.network] for each in choosers]
            policies = dict(zip(connection.book.spec.policy_names, graphs, strict=True))
            return events.frame({"type": "POLICY", "version": version, "policies": policies})
        return await asyncio.shield(self._once(connection, request))

    def _welcome(self, connection: _Connection, hello: Hello) -> dict[str, Any]:
        if hello.protocol != events.PROTOCOL:
            raise ProtocolError(f"the client speaks protocol {hello.protocol} and this gateway {events.PROTOCOL}")
        if not connection.rllink and token() and not hmac.compare_digest(hello.token.encode(), token().encode()):
            raise ProtocolError(f"the token is wrong or missing. Give the client the gateway's {TOKEN}")
        connection.client, book = hello.client, connection.book
        return {
            "type": "WELCOME",
            "gateway": self._name,
            "spaces": write_spaces(book.spaces),
            "agent_policies": book.spec.agent_policies,
            "episode_timeout": book.spec.episode_timeout,
            "max_bytes": events.frame_limit(book.spaces),
        }

    def _once(self, connection: _Connection, request: Events) -> asyncio.Task[bytes]:
        """A request that is sent again, on any connection, gets the answer of its first copy."""
        number, task = self._last.get(connection.client, (-1, None))
        if task and request.number == number:
            return task
        if task and (request.number < number or not task.done()):
            raise ProtocolError(f"request {request.number} is out of turn: the last was {number}")
        self._forget(connection.client)
        task = self._loop.create_task(self._events(connection.book, connection.client, request))
        self._last[connection.client] = request.number, task
        while len(self._last) > MAX_REMEMBERED or self._remembered > MAX_REMEMBERED_BYTES:
            self._forget(next(iter(self._last)))
        return task

    def _forget(self, client: str) -> None:
        _, task = self._last.pop(client, (0, None))
        if task and not task.cancel() and not task.cancelled() and not task.exception():
            self._remembered -= len(task.result())

    async def _events(self, book: Book, client: str, request: Events) -> bytes:
        results: list[Result] = []
        asks: list[Ask] = []
        trains = False

        def enter() -> Iterator[None]:
            nonlocal trains
            for raw in request.events:
                try:
                    event = events.parse(raw, Event)
                    results.append(book.enter(client, event, asks))
                    trains = trains or (isinstance(event, events.Act) and book.find((client, event.episode)).training)
                except Error as error:
                    results.append(Result(error=str(error)))
                yield

        await self._in_turns(enter())
        if trains:
            await self._leave_to_go_on()
        for start in range(0, len(asks), 256):
            if not self._asks:
                self._loop.call_soon(self._answer, book)  # after all others who are ready now
            self._asks += asks[start : start + 256]
            await asyncio.shield(self._answered)
        reply = events.frame(
            {"type": "RESULTS", "version": book.order.version, "era": book.order.era, "results": results}
        )
        self._remembered += len(reply)
        return reply

    def _answer(self, book: Book) -> None:
        asks, self._asks, answered, self._answered = self._asks, [], self._answered, self._loop.create_future()
        answered.set_result(None)
        with self.lock:
            book.answer(asks)

    async def _rllink(self, connection: _Connection, link: Link, request: Rllink) -> dict[str, Any] | None:
        if request.type in ("PING", "GET_CONFIG"):
            return {"type": "PONG"} if request.type == "PING" else link.config()
        if connection.book.order.tasks:
            raise ProtocolError("the run has tasks, and RLlink has no message for them. Use rollmq.Client")
        checked: list[Steps] = []

        def check() -> Iterator[None]:
            for raw in request.episodes if request.type != "GET_STATE" else ():
                if steps := link.check(events.parse(raw, Chunk)):
                    checked.append(steps)
                yield

        await self._in_turns(check())
        owed = request.type != "EPISODES"
        with self.lock:
            if owed and not self._paused(sum(len(steps.logps) for steps in checked)):
                connection.write(events.frame(link.state()))  # the client samples on while its steps are entered
                owed = False
        await self._in_turns(turn for steps in checked for turn in link.enter(steps))
        await self._leave_to_go_on()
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

    async def _leave_to_go_on(self) -> None:
        while True:
            with self.lock:
                if not self._paused(0):
                    return
            await asyncio.shield(self._changed)
