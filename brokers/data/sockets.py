"""ZeroMQ sockets as rollmq sets them up. They do not promise delivery, so data messages are acknowledged."""

from urllib.parse import urlsplit

import zmq

from rollmq.brokers.security.credentials import Credentials
from rollmq.brokers.security.listeners import is_loopback_ip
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


def validation_error(address: str, key: str, keys: Credentials | None) -> str:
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
        return is_loopback_ip(urlsplit(address).hostname or "")
    except ValueError:  # a broker may advertise any text
        return False


def connect_to_broker(socket: zmq.Socket, address: str, keys: Credentials | None, ipv6: bool) -> None:
    """Each connection keeps the options that the socket had when it was made."""
    # A sweep has checked the broker's key, and passes the rows on to its trials in a folder that is closed to others.
    from_a_sweep = socket.type == zmq.PULL and address.startswith("ipc://")
    if keys and not from_a_sweep:
        socket.curve_publickey, socket.curve_secretkey = keys.public.encode(), keys.secret.encode()
        socket.curve_serverkey = keys.broker.encode()
    else:
        socket.curve_server = False
    socket.ipv6 = ipv6
    try:
        socket.connect(address)
    except zmq.ZMQError as error:
        raise ProtocolError(f"a broker advertises the unusable address {address!r:.100}: {error}") from None
