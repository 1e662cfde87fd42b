"""A client's connection to a gateway."""

import contextlib
import socket
import time
from typing import Any

import msgspec

from rollmq.brokers.security.listeners import parse_address
from rollmq.schemas.errors import Error, ProtocolError, Timeout
from rollmq.schemas.wire import client_protocol

RETRY_SECONDS = 0.1


class GatewayConnection:
    """Its methods raise OSError when the connection is lost, and leave it closed."""

    def __init__(self, address: str, hello: client_protocol.Hello) -> None:
        self.address, self._where, self._hello = address, parse_address(address, "The address"), hello
        self._socket: socket.socket | None = None
        self.welcome: dict[str, Any] = {}

    def connect(self, deadline: float) -> None:
        if not self._socket:
            self._socket = socket.create_connection(self._where, _left(deadline))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.welcome = self.request(self._hello, deadline)

    def request(self, message: Any, deadline: float) -> dict[str, Any]:
        assert self._socket
        try:
            self._socket.settimeout(_left(deadline))
            self._socket.sendall(client_protocol.frame(message))
            length = client_protocol.body_length(
                self._read(client_protocol.HEADER, deadline), client_protocol.MAX_FRAME
            )
            reply = msgspec.json.decode(self._read(length, deadline), type=dict)
            if reply.get("type") == "ERROR":
                raise Error(f"The gateway at {self.address} refused this client: {reply['message']}.")
            return reply
        except (ProtocolError, msgspec.DecodeError) as error:
            self.close()
            what = "it speaks HTTP, as `rollmq serve` does" if "b'HTTP/" in str(error) else error
            raise Error(f"What answers at {self.address} is not a rollmq gateway: {what}") from None
        except BaseException:  # after Ctrl-C too, half a message may be under way
            self.close()
            raise

    def _read(self, count: int, deadline: float) -> bytes:
        assert self._socket
        parts = []
        while count:
            self._socket.settimeout(_left(deadline))
            if not (part := self._socket.recv(min(count, 1 << 16))):
                raise ConnectionResetError("the gateway closed the connection")
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def lost(self, error: OSError, deadline: float) -> None:
        """Waits a moment before the next try, or gives up."""
        if time.monotonic() + RETRY_SECONDS < deadline:
            time.sleep(RETRY_SECONDS)
        elif isinstance(error, TimeoutError):
            raise Timeout(
                f"The gateway at {self.address} has not answered within the client's `timeout`. It waits for its "
                "learner's first policy, and under --lag 0 for each update. The same call can be made again."
            ) from None
        else:
            raise Timeout(
                f"No gateway at {self.address} within the client's `timeout`: {error}. "
                "Start `rollmq train --external`, whose --listen is this address."
            ) from None

    def close(self) -> None:
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.close()
            self._socket = None


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)
