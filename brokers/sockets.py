"""The two ends of the data plane. Neither promises delivery: parcels are numbered and acknowledged above them."""

from collections.abc import Collection, Sequence

import zmq

from rollmq.schemas.errors import ProtocolError

QUEUE_MESSAGES = 64


def open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.hwm = QUEUE_MESSAGES
    socket.copy_threshold = 1 << 20  # below this, a copy costs less than waking the thread that frees a lent buffer
    # TCP's keepalive, because ZMTP heartbeats lose data on a full queue.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 5
    return socket


def _connect(socket: zmq.Socket, address: str) -> None:
    try:
        socket.connect(address)
    except zmq.ZMQError as error:
        raise ProtocolError(f"a broker advertises the unusable address {address!r:.100}: {error}") from None


class Sender:
    """A worker's end: connected to one broker at a time."""

    def __init__(self) -> None:
        self._context = zmq.Context()
        self._socket: zmq.Socket | None = None
        self._route: tuple[str, int] | None = None

    def aim(self, address: str, attempt: int) -> None:
        """A new address or attempt discards what is queued, so that resent parcels never pile up."""
        if self._route != (address, attempt):
            if self._socket is not None:
                self._socket.close()
            self._socket, self._route = open_socket(self._context, zmq.PUSH), (address, attempt)
            _connect(self._socket, address)

    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        assert self._socket is not None
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def close(self) -> None:
        self._context.destroy()


class Receiver:
    """The learner's end: connected to every broker."""

    def __init__(self, wake_fd: int) -> None:
        self._context = zmq.Context()
        self._socket = open_socket(self._context, zmq.PULL)
        self._addresses: set[str] = set()
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(wake_fd, zmq.POLLIN)

    def follow(self, addresses: Collection[str]) -> None:
        for address in self._addresses.difference(addresses):
            self._addresses.remove(address)
            self._socket.disconnect(address)
        for address in set(addresses) - self._addresses:
            _connect(self._socket, address)
            self._addresses.add(address)

    def receive(self, wait: float) -> list[memoryview] | None:
        """One message's frames; None after `wait` seconds, or as soon as `wake_fd` is readable."""
        if self._socket not in dict(self._poller.poll(int(wait * 1000))):
            return None
        return [frame.buffer for frame in self._socket.recv_multipart(copy=False)]

    def close(self) -> None:
        self._context.destroy()
