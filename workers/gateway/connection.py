"""One client's TCP connection to a gateway: TLS, framing, and the limits on time and memory."""

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import Callable
from typing import Any, Protocol

from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.wire.client_protocol import HEADER, body_length, frame
from rollmq.workers.gateway.conversation import Conversation

TRANSFER_SECONDS = 30.0  # for a greeting, for the rest of a message that has begun, and for a reply to be read
LINGER_SECONDS = 1.0  # after a refusal, since closing on unread data would discard the reason
TLS_HANDSHAKE = 0x16  # the first byte of one


class Server(Protocol):
    now: float  # it counts only the time in which the gateway ran
    scratch: memoryview

    def opened(self, connection: "Connection") -> None: ...

    def closed(self, connection: "Connection") -> None: ...

    def handle(self, connection: "Connection", body: bytes) -> None: ...

    def warn(self, error: Error) -> None: ...


class Connection(asyncio.BufferedProtocol):
    """It hands its server one request at a time, and reads no more until `done` is called.

    TLS is done here, and not by asyncio, so that a client without it can be told so.
    """

    def __init__(self, server: Server, rllink: bool, tls: ssl.SSLContext | None) -> None:
        self._server, self.rllink, self._context = server, rllink, tls
        self.conversation: Conversation | None = None  # it has none while the gateway has no learner
        self._input, self._deadline = bytearray(), math.inf
        self._tls: ssl.SSLObject | None = None
        self._from_peer, self._to_peer = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._begun = self._busy = self._unread = self._paused = self._ended = self._refused = False

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self.host: str = (transport.get_extra_info("peername") or ("",))[0]
        self._write: Callable[[bytes], None] = transport.write
        with contextlib.suppress(OSError):  # it may be gone already
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport.set_write_buffer_limits(0)
        self._server.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._refused = True
        self._server.closed(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._server.scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._refused:
            return
        data = self._server.scratch[:nbytes]
        try:
            if not self._begun:
                self._begin(data[0])
            self._input += self._decrypted(self._tls, data) if self._tls else data
        except Error as error:
            self.refuse(error)
        except ssl.SSLError as error:
            self._server.warn(ProtocolError(f"TLS failed ({error.reason}). Check the client's address"))
            self._write(self._to_peer.read())
            self._linger()
        self.go_on()

    def _begin(self, first_byte: int) -> None:
        self._begun = True
        if self._context and first_byte != TLS_HANDSHAKE:
            raise ProtocolError("this gateway speaks only TLS. Give the client the address that begins with tls://")
        if first_byte == TLS_HANDSHAKE and not self._context:
            raise ProtocolError("the client speaks TLS, and this port does not. Give the run --tls-cert")
        if self._context:
            self._tls = self._context.wrap_bio(self._from_peer, self._to_peer, server_side=True)

    def _decrypted(self, tls: ssl.SSLObject, data: memoryview) -> bytes:
        self._from_peer.write(data)
        parts = []
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            while part := tls.read(1 << 16):  # which also does the handshake
                parts.append(part)
        if self._to_peer.pending:
            self._write(self._to_peer.read())
        return b"".join(parts)

    def eof_received(self) -> bool:
        self._ended = True
        if self._refused or not self.conversation:
            self.abort()
        self.go_on()
        return True

    def pause_writing(self) -> None:
        self._unread, self._deadline = True, self._server.now + TRANSFER_SECONDS

    def resume_writing(self) -> None:
        self._unread = False
        if not self._refused:
            self._deadline = math.inf
            asyncio.get_running_loop().call_soon(self.go_on)

    def send(self, data: bytes) -> None:
        if data and not self._refused and not self._transport.is_closing():
            if self._tls:
                self._tls.write(data)
                data = self._to_peer.read()
            self._write(data)

    def done(self) -> None:
        """Others are served before its next request, or a client that never stops sending would be served alone."""
        self._busy = False
        if self._input or self._ended or self._paused or not (self.conversation and self.conversation.greeted):
            asyncio.get_running_loop().call_soon(self.go_on)

    def go_on(self) -> None:
        if self._refused:
            return
        if self._busy or self._unread or not self.conversation:
            self._pause_reading(len(self._input) >= len(self._server.scratch))
            return
        self._pause_reading(False)
        try:
            if (body := self._next_body(self.conversation.max_bytes)) is not None:
                self._busy, self._deadline = True, math.inf
                self._server.handle(self, body)
            elif self._ended and self._input:
                raise ProtocolError("the connection ended in the middle of a message")
            elif self._ended:
                self.abort()
            elif self._input or not self.conversation.greeted:
                self._deadline = min(self._deadline, self._server.now + TRANSFER_SECONDS)
        except Error as error:
            self.refuse(error)

    def _next_body(self, limit: int) -> bytes | None:
        data = self._input
        if len(data) < HEADER or len(data) < (end := HEADER + body_length(bytes(data[:HEADER]), limit)):
            return None
        body = bytes(data[HEADER:end])
        del data[:end]
        if len(data) >= len(self._server.scratch):
            self._pause_reading(True)
        return body

    def _pause_reading(self, pause: bool) -> None:
        if pause != self._paused and not self._ended:
            self._paused = pause
            (self._transport.pause_reading if pause else self._transport.resume_reading)()

    def check_deadline(self) -> None:
        if self._server.now > self._deadline:
            if self._refused or self._unread:
                self.abort()
            else:
                self.refuse(ProtocolError(f"a message was not whole after {TRANSFER_SECONDS:g} s"))

    def refuse(self, error: Error) -> None:
        if not self._refused:
            self._server.warn(error)
            with contextlib.suppress(ssl.SSLError):  # in the middle of a handshake
                self.send(frame({"type": "ERROR", "message": str(error)}))
            self._linger()

    def _linger(self) -> None:
        self._refused, self._deadline = True, self._server.now + LINGER_SECONDS
        self._input.clear()
        self._pause_reading(False)
        with contextlib.suppress(OSError):
            self._transport.write_eof()

    def abort(self) -> None:
        self._refused = True
        self._transport.abort()
