"""The two ends of the data plane. Neither promises delivery: parcels are numbered and acknowledged above them."""

import ipaddress
import itertools
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import zmq
from zmq.utils.monitor import recv_monitor_message

from rollmq.brokers.credentials import Credentials
from rollmq.schemas.errors import Error, ProtocolError

QUEUE_MESSAGES = 64


def open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.hwm = QUEUE_MESSAGES
    socket.copy_threshold = 1 << 20  # below this, a copy costs less than waking the thread that frees a lent buffer
    # TCP's keepalive, because ZMTP heartbeats lose data on a full queue.
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 5
    return socket


def objection(address: str, key: str, keys: Credentials | None) -> str:
    """Why a broker that advertises this public key, or none, is not to be used."""
    if key and not keys:
        return f"the broker at {address} needs a key. Add --keys FILE"
    if key and keys and key != keys.broker:
        return f"the broker at {address} has another key than --keys expects. Use files from one `rollmq keygen`"
    if keys and not key and not _on_this_machine(address):
        return f"the broker at {address} does not encrypt. Start it with --keys too"
    return ""


def _on_this_machine(address: str) -> bool:
    try:
        return ipaddress.ip_address(urlsplit(address).hostname or "").is_loopback
    except ValueError:
        return False


def _connect(socket: zmq.Socket, address: str, keys: Credentials | None) -> None:
    """Each connection keeps the options that the socket had when it was made."""
    if keys:
        socket.curve_publickey, socket.curve_secretkey = keys.public.encode(), keys.secret.encode()
        socket.curve_serverkey = keys.broker.encode()
    else:
        socket.curve_server = False
    try:
        socket.connect(address)
    except zmq.ZMQError as error:
        raise ProtocolError(f"a broker advertises the unusable address {address!r:.100}: {error}") from None


class Sender:
    """A worker's end: connected to one broker at a time."""

    def __init__(self, keys: Credentials | None = None) -> None:
        self._context, self._keys = zmq.Context(), keys
        self._socket: zmq.Socket | None = None
        self._refusals: zmq.Socket | None = None
        self._route: tuple[str, int] | None = None
        self._monitors = itertools.count()

    def aim(self, address: str, attempt: int, key: str = "") -> None:
        """A new address or attempt discards what is queued, so that resent parcels never pile up."""
        # ZeroMQ tells of a refusal only through a monitor. 400 is the broker's verdict; the rest are its failures.
        if (
            self._keys
            and self._refusals
            and self._refusals.poll(0)
            and recv_monitor_message(self._refusals)["value"] == 400
        ):
            raise Error(
                f"The broker at {address} refused the key {self._keys.name!r}, which is not on its allow-list. "
                "If it is new, restart the broker with the new broker.key."
            )
        if self._route != (address, attempt):
            if problem := objection(address, key, self._keys):
                raise Error(f"This worker cannot join: {problem}.")
            self._hang_up()
            self._socket, self._route = open_socket(self._context, zmq.PUSH), (address, attempt)
            if key:
                place = f"inproc://refusals-{next(self._monitors)}"
                self._refusals = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH, place)
            _connect(self._socket, address, self._keys if key else None)

    def _hang_up(self) -> None:
        if self._socket and self._refusals:
            self._socket.disable_monitor()
            self._refusals.close(0)
        if self._socket:
            self._socket.close()
        self._socket = self._refusals = None

    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        assert self._socket is not None
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def close(self) -> None:
        self._hang_up()
        self._context.destroy()


class Receiver:
    """The learner's end: connected to every broker."""

    def __init__(self, wake_fd: int, keys: Credentials | None = None) -> None:
        self._context, self._keys = zmq.Context(), keys
        self._socket = open_socket(self._context, zmq.PULL)
        self._brokers: dict[str, str] = {}
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(wake_fd, zmq.POLLIN)

    def follow(self, brokers: Mapping[str, str]) -> None:
        """Each address comes with its broker's public key, if it has one."""
        for address, _ in self._brokers.items() - brokers.items():
            del self._brokers[address]
            self._socket.disconnect(address)
        for address, key in brokers.items() - self._brokers.items():
            _connect(self._socket, address, self._keys if key else None)
            self._brokers[address] = key

    def receive(self, wait: float) -> list[memoryview] | None:
        """One message's frames; None after `wait` seconds, or as soon as `wake_fd` is readable."""
        if self._socket not in dict(self._poller.poll(int(wait * 1000))):
            return None
        return [frame.buffer for frame in self._socket.recv_multipart(copy=False)]

    def close(self) -> None:
        self._context.destroy()
