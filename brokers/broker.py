"""The broker: a PULL to PUSH proxy that keeps nothing and tells the learner where it is."""

import contextlib
import logging
import socket
import threading
import time

import zmq

from rollmq.brokers.connection import RedisDown
from rollmq.brokers.control import FleetEnd
from rollmq.brokers.sockets import open_socket
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.messages import Broker

log = logging.getLogger("rollmq")

MAX_FRAME_BYTES = 256 << 20  # above the parcel limit, so that the learner can say what was wrong
LOOPBACK = "127.0.0.1:0"


def parse_bind(bind: str) -> tuple[str, int]:
    host, _, port = bind.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65534:
        raise UsageError(f"--bind takes HOST:PORT with a port up to 65534, such as 127.0.0.1:5555, not {bind!r}.")
    return host, int(port)


def serve(url: str, run: str, bind: str = LOOPBACK) -> None:
    """Runs until interrupted. Workers connect to the port of `bind`, the learner to the next one."""
    host, port = parse_bind(bind)
    context = zmq.Context()
    front, back = open_socket(context, zmq.PULL), open_socket(context, zmq.PUSH)
    front.maxmsgsize = MAX_FRAME_BYTES
    try:
        notice = Broker(_bind(front, host, port), _bind(back, host, port and port + 1))
    except Error:
        context.destroy()
        raise
    log.info("Broker for run %r: workers connect to %s, the learner to %s", run, notice.front, notice.back)
    threading.Thread(target=_forward, args=(front, back), daemon=True).start()
    control = FleetEnd(url, run)
    try:
        _advertise(control, notice)
    finally:
        control.close()
        context.term()


def _bind(end: zmq.Socket, host: str, port: int) -> str:
    try:
        address = socket.gethostbyname("0.0.0.0" if host == "*" else host)
        end.bind(f"tcp://{address}:{port or '*'}")
    except (OSError, zmq.ZMQError) as error:
        raise Error(f"Cannot listen on {host}:{port}: {error}. Choose another address with --bind.") from None
    bound = end.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
    return f"tcp://{socket.gethostname() if address == '0.0.0.0' else address}:{bound}"


def _forward(front: zmq.Socket, back: zmq.Socket) -> None:
    with front, back, contextlib.suppress(zmq.ContextTerminated):
        zmq.proxy(front, back)


def _advertise(control: FleetEnd, notice: Broker) -> None:
    last = None
    while True:
        try:
            state = "A learner is connected" if control.report(notice) else "Waiting for a learner"
        except RedisDown:
            state = "Waiting for Redis to come back"
        if state != last:
            log.info(last := state)
        time.sleep(0.2)
