"""A client's connection to a gateway."""

import contextlib
import hashlib
import socket
import ssl
import time
from typing import Any

import msgspec

from rollmq.brokers.security.tls import client_target
from rollmq.schemas.errors import Error, ProtocolError, Timeout
from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.client_protocol import HEADER, MAX_FRAME, Hello

RETRY_SECONDS = 0.1
TIMEOUT_SLACK = 0.02  # setting a socket's timeout is a system call, so one that is this near is left as it is

_WRONG_HOST = (62, 64)  # OpenSSL's codes for a host name and an IP address that a certificate does not list
_ANY_ANSWER = msgspec.json.Decoder(dict)


class GatewayConnection:
    """Its methods raise OSError when the connection is lost, and leave it closed."""

    def __init__(self, address: str, token: str) -> None:
        self.address, self._target, self._token = address, client_target(address), token
        self._socket: socket.socket | None = None
        self._timeout = 0.0

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def connect(self, hello: Hello, deadline: float) -> dict[str, Any]:
        """Returns the WELCOME."""
        self._socket, self._timeout = self._open(deadline), 0.0
        answer = self.request(hello, deadline)
        if answer.get("type") == "CHALLENGE":
            proof = client_protocol.proof(self._token, answer["nonce"])
            answer = self.request(msgspec.structs.replace(hello, proof=proof), deadline)
        if answer.get("type") != "WELCOME":
            self.close()
            raise Error(f"What answers at {self.address} is not a rollmq gateway.")
        return answer

    def _open(self, deadline: float) -> socket.socket:
        host, port, context, fingerprint = self._target
        with contextlib.ExitStack() as undo:
            link = undo.enter_context(socket.create_connection((host, port), _left(deadline)))
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if context:
                link = undo.enter_context(self._secure(link, context))
                found = hashlib.sha256(link.getpeercert(binary_form=True) or b"").hexdigest()
                if fingerprint not in ("", found):
                    raise Error(
                        f"The certificate at {host}:{port} has the fingerprint {found}, and not the one in the "
                        "client's address. Copy the address from the run's log."
                    )
            undo.pop_all()
            return link

    def _secure(self, link: socket.socket, context: ssl.SSLContext) -> ssl.SSLSocket:
        try:
            return context.wrap_socket(link, server_hostname=self._target.host)
        except ssl.SSLCertVerificationError as error:
            if error.verify_code in _WRONG_HOST:
                raise Error(
                    f"The certificate at {self.address} is for another host than {self._target.host!r}. Use a name "
                    "that it lists, or add its #FINGERPRINT from the run's log to the address."
                ) from None
            raise Error(
                f"The certificate at {self.address} is not trusted: {error.verify_message}. Add its #FINGERPRINT "
                "from the run's log to the address, or name its authority's certificate in SSL_CERT_FILE."
            ) from None
        except ssl.SSLError as error:
            if isinstance(error, ssl.SSLEOFError | ssl.SSLSyscallError | ssl.SSLZeroReturnError):
                raise
            raise Error(
                f"TLS with {self.address} failed ({error.reason}). Give the run --tls-cert, or leave out tls://."
            ) from None

    def request(self, message: Any, deadline: float, decoder: msgspec.json.Decoder = _ANY_ANSWER) -> Any:
        try:
            self._limited(deadline).sendall(client_protocol.frame(message))
            body = self._read(deadline)
            try:
                if type(answer := decoder.decode(body)) is not dict or answer.get("type") != "ERROR":
                    return answer
            except msgspec.ValidationError:
                pass  # an ERROR is not of the decoder's type
            if not (reason := _ANY_ANSWER.decode(body).get("message")):
                raise ProtocolError("its answer is not the one that the protocol has")
            older = " Upgrade the run's rollmq." * str(reason).endswith("this gateway 1")
            raise Error(f"The gateway at {self.address} refused this client: {reason}.{older}")
        except (ProtocolError, msgspec.DecodeError) as error:
            self.close()
            what = "it speaks HTTP, as `rollmq serve` does" if "b'HTTP/" in str(error) else error
            raise Error(f"What answers at {self.address} is not a rollmq gateway: {what}") from None
        except BaseException:  # after Ctrl-C too, half a message may be under way
            self.close()
            raise

    def _limited(self, deadline: float) -> socket.socket:
        assert self._socket
        if not 0 <= (left := _left(deadline)) - self._timeout < TIMEOUT_SLACK or not self._timeout:
            self._timeout = max(left - TIMEOUT_SLACK / 2, left / 2)
            self._socket.settimeout(self._timeout)
        return self._socket

    def _read(self, deadline: float) -> bytearray:
        """One message. Nothing follows it, so it may be read in as few calls as possible."""
        data, end = bytearray(), HEADER
        while len(data) < end:
            if not (part := self._limited(deadline).recv(1 << 16)):
                raise ConnectionResetError("the gateway closed the connection")
            data += part
            if end == HEADER <= len(data):
                end += client_protocol.body_length(bytes(data[:HEADER]), MAX_FRAME)
        del data[:HEADER]
        return data

    def lost(self, error: OSError, deadline: float) -> None:
        """Waits a moment before the next try, or gives up."""
        if time.monotonic() + RETRY_SECONDS < deadline:
            time.sleep(RETRY_SECONDS)
        elif isinstance(error, TimeoutError):
            raise Timeout(
                f"The gateway at {self.address} has not answered within the client's `timeout`. It waits for its "
                "learner's first policy, and under --lag 0 or --pace-clients for each update. The same call can be "
                "made again."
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
