"""The broker: a PULL to PUSH proxy that keeps nothing and tells the learner where it is."""

import contextlib
import logging
import socket
import threading
import time
from types import SimpleNamespace

import zmq

from rollmq.brokers.control.redis_connection import RedisDown
from rollmq.brokers.control.redis_messaging import FleetControl
from rollmq.brokers.data.sockets import open_socket
from rollmq.brokers.security.credentials import Credentials
from rollmq.brokers.security.listeners import parse_address
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.settings import LOOPBACK
from rollmq.schemas.wire.messages import Broker

log = logging.getLogger("rollmq")

MAX_FRAME_BYTES = 256 << 20  # above a data message's limit, so that the learner can say what was wrong


def parse_bind(bind: str, flag: str = "--bind") -> tuple[str, int]:
    host, port = parse_address(bind, flag)
    if port == 65535:
        raise UsageError(f"{flag} takes its port and the next, so HOST:PORT needs a port up to 65534.")
    return "0.0.0.0" if host == "*" else host, port


def serve(url: str, run: str, bind: str = LOOPBACK, advertise: str = "", keys: Credentials | None = None) -> None:
    """Runs until interrupted. Workers connect to the port of `bind`, the learner to the next one."""
    host, port = parse_bind(bind)
    with contextlib.ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.term)
        with contextlib.ExitStack() as sockets:
            front, back = (sockets.enter_context(open_socket(context, kind)) for kind in (zmq.PULL, zmq.PUSH))
            front.maxmsgsize, back.maxmsgsize = MAX_FRAME_BYTES, 1 << 16
            front.backlog = 4096  # a whole fleet comes at once
            if keys:
                _require_keys(front, back, keys, stack)
            bound = _bind(front, host, port), _bind(back, host, port and port + 1)
            sockets.pop_all()
        (forwarding := threading.Thread(target=_forward, args=(front, back), daemon=True)).start()
        if advertise:
            host, port = parse_bind(advertise, "--advertise")
            bound = f"tcp://{host}:{port}", f"tcp://{host}:{port + 1}"
        log.info("Broker for run %r: workers connect to %s, the learner to %s", run, *bound)
        control = stack.enter_context(contextlib.closing(FleetControl(url, run)))
        _advertise(control, Broker(*bound, keys.public if keys else ""), forwarding)


def _require_keys(front: zmq.Socket, back: zmq.Socket, keys: Credentials, stack: contextlib.ExitStack) -> None:
    """CURVE alone would admit any key. A learner's own workers use its key, but no worker may take rows."""
    from zmq.auth.thread import ThreadAuthenticator  # it loads asyncio

    allowed = {"front": {*keys.workers.values(), *keys.learners.values()}, "back": set(keys.learners.values())}
    allow_list = SimpleNamespace(callback=lambda domain, key: key.decode() in allowed[domain])
    authenticator = ThreadAuthenticator(front.context)
    authenticator.start()
    stack.callback(authenticator.stop)
    for end, domain in ((front, "front"), (back, "back")):
        authenticator.configure_curve_callback(domain, allow_list)
        end.curve_secretkey, end.curve_server, end.zap_domain = keys.secret.encode(), True, domain.encode()
        end.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)  # so that nobody gets in once the authenticator has stopped


def _bind(end: zmq.Socket, host: str, port: int) -> str:
    try:
        address = socket.gethostbyname(host)
        end.bind(f"tcp://{address}:{port or '*'}")
    except (OSError, zmq.ZMQError) as error:
        raise Error(
            f"Cannot listen on {host}:{port}: {error}. Choose another --bind; it takes its port and the next."
        ) from None
    bound = end.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
    return f"tcp://{socket.gethostname() if address == '0.0.0.0' else address}:{bound}"


def _forward(front: zmq.Socket, back: zmq.Socket) -> None:
    with front, back, contextlib.suppress(zmq.ContextTerminated):
        while True:
            with contextlib.suppress(zmq.Again):  # libzmq's proxy gives up when a peer leaves at the wrong moment
                zmq.proxy(front, back)


def _advertise(control: FleetControl, notice: Broker, forwarding: threading.Thread) -> None:
    last = None
    while forwarding.is_alive():
        try:
            state = "A learner is connected" if control.report(notice) else "Waiting for a learner"
        except RedisDown:
            state = "Waiting for Redis to come back"
        if state != last:
            log.info(last := state)
        time.sleep(0.2)
    raise Error("The broker has stopped passing messages on. Start it again.")
