"""What a connection to `rollmq serve` may cost.

uvicorn has no deadline for a request or for an unread answer, and its own limit on connections refuses newcomers, so
that one client could shut out all others. Here it is the connection that takes the most that goes.

This is the only code that builds on uvicorn's private `H11Protocol`. pyproject.toml caps uvicorn's version, and each
limit has a test.
"""

import asyncio
import socket
import time
from collections import Counter
from http import HTTPStatus
from typing import Any

import h11
import msgspec
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 512
MAX_HELD_BYTES = 64 << 20  # of requests and unread answers, over all connections
MAX_AHEAD_BYTES = 1 << 20  # of waiting requests and unread answers, on a connection that asks again
MAX_HEAD_BYTES = 16 << 10
MAX_CHUNKS = 128  # of a body, besides one for each KiB; even the shortest takes the parser's time
READ_BYTES = 32 << 10  # from one connection, before the others have their turn
IDLE_SECONDS = 5
DEADLINE_SECONDS = 15.0  # from one answer to the next


class _Parser(h11.Connection):
    _chunks = 0.0

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request):
            self._chunks = 0
        elif isinstance(event, h11.Data):
            self._chunks += event.chunk_start - len(event.data) / 1024
        if self._chunks > MAX_CHUNKS:
            raise h11.RemoteProtocolError("too many chunks")
        return event


class Connection(H11Protocol):
    _all_held = 0  # a process has one server
    client_host: str | None

    def connection_made(self, transport: Any) -> None:
        if len(others := self._others()) >= MAX_CONNECTIONS:
            by_host = Counter(other.client_host for other in others)
            stalest = max(others, key=lambda other: (by_host[other.client_host], -other.waiting_since))
            stalest.drop(503, f"the server has {MAX_CONNECTIONS} connections, and this one was quiet for longest")
        self.conn, transport.max_size = _Parser(h11.SERVER, MAX_HEAD_BYTES), READ_BYTES
        super().connection_made(transport)
        # Otherwise an answer's body waits some 40 ms for its head to be acknowledged.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client_host, self.held_bytes = self.client[0] if self.client else None, 0
        self._timer = self._start_clock()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._check_ahead()
        self._hold(self.held_bytes + len(data))

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self._start_clock()
        self._hold(self._ahead() + self.transport.get_write_buffer_size())
        if self._ahead():
            self._check_ahead()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self.drop(400, f"this is not HTTP, or has a head over {MAX_HEAD_BYTES:,} bytes, or many chunks under 1 KiB")

    def pause_writing(self) -> None:
        """An answer goes to the transport at once, where it is counted, and does not wait unseen in its task."""

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.connections.discard(self)
        self._hold(0)
        super().connection_lost(exc)

    def _others(self) -> list["Connection"]:
        return [other for other in self.connections if isinstance(other, Connection)]

    def _ahead(self) -> int:
        return len(self.conn.trailing_data[0])

    def _check_ahead(self) -> None:
        if self._ahead() + self.transport.get_write_buffer_size() > MAX_AHEAD_BYTES:
            self.drop(429, f"over {MAX_AHEAD_BYTES:,} bytes are waiting. Read each answer before asking again")

    def _start_clock(self) -> asyncio.TimerHandle:
        self.waiting_since = time.monotonic()
        problem = f"a request must arrive and be answered within {DEADLINE_SECONDS:g} s"
        return self.loop.call_later(DEADLINE_SECONDS, self.drop, 408, problem)

    def _hold(self, size: int) -> None:
        size *= self in self.connections
        Connection._all_held += size - self.held_bytes
        self.held_bytes = size
        while size and Connection._all_held > MAX_HELD_BYTES:
            largest = max(self._others(), key=lambda other: other.held_bytes)
            largest.drop(503, f"the server holds {MAX_HELD_BYTES:,} bytes for clients, and the most for this one")

    def drop(self, status: int, problem: str) -> None:
        if not self.transport.is_closing() and not self.transport.get_write_buffer_size():
            body = msgspec.json.encode({"detail": problem})
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
        self.transport.abort()  # `close` would wait for a client that never reads
        self.connections.discard(self)
        self._hold(0)
