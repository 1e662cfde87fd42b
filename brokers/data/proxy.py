"""The broker: a PULL to PUSH proxy, and a two-way relay, that keep nothing. It tells the learner where they are."""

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
from rollmq.brokers.security.listeners import format_address, parse_address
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


def serve(
    url: str,
    run: str,
    bind: str = LOOPBACK,
    advertise: str = "",
    keys: Credentials | None = None,
    relay_port: int | None = None,
) -> None:
    """Runs until interrupted. Workers connect to the port of `bind`, the learner to the next one.

    The relay has two more, in the same way. It passes requests to the worker that they name, and replies back.
    """
    host, port = parse_bind(bind)
    kinds = [(zmq.PULL, zmq.PUSH, port)] + ([] if relay_port is None else [(zmq.ROUTER, zmq.DEALER, relay_port)])
    with contextlib.ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.term)
        if keys:
            _authenticate(context, keys, stack)
        with contextlib.ExitStack() as sockets:
            pairs, bound = [], []
            for (*both, first), flag in zip(kinds, ("--bind", "--relay-port"), strict=False):
                front, back = (sockets.enter_context(open_socket(context, kind)) for kind in both)
                _set_up(front, back, keys)
                pairs.append((front, back))
                bound.append((_bind(front, host, first, flag), _bind(back, host, first and first + 1, flag)))
            sockets.pop_all()
        threads = [threading.Thread(target=_forward, args=pair, daemon=True) for pair in pairs]
        for thread in threads:
            thread.start()
        if advertise:
            host, port = parse_bind(advertise, "--advertise")
            bound = [(_endpoint(host, one), _endpoint(host, one + 1)) for one in (port, relay_port) if one]
        log.info("Broker for run %r: workers connect to %s, the learner to %s", run, *bound[0])
        if relay := bound[1] if bound[1:] else None:
            log.info("Its relay, for a vector env, has %s for workers and %s for the learner", *relay)
        control = stack.enter_context(contextlib.closing(FleetControl(url, run)))
        _advertise(control, Broker(*bound[0], keys.public if keys else "", relay), threads)


def _set_up(front: zmq.Socket, back: zmq.Socket, keys: Credentials | None) -> None:
    relays = front.type == zmq.ROUTER
    front.maxmsgsize, back.maxmsgsize = MAX_FRAME_BYTES, MAX_FRAME_BYTES if relays else 1 << 16
    front.backlog = 4096  # a whole fleet comes at once
    if relays:
        front.router_handover = 1  # to a worker that has connected again
    if not keys:
        return
    for end, domain in ((front, b"front"), (back, b"back")):
        end.curve_secretkey, end.curve_server, end.zap_domain = keys.secret.encode(), True, domain
        end.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)  # so that nobody gets in once the authenticator has stopped


def _authenticate(context: zmq.Context, keys: Credentials, stack: contextlib.ExitStack) -> None:
    """CURVE alone would admit any key. A learner's own workers use its key, but no worker may take rows."""
    from zmq.auth.thread import ThreadAuthenticator  # it loads asyncio

    allowed = {"front": {*keys.workers.values(), *keys.learners.values()}, "back": set(keys.learners.values())}
    allow_list = SimpleNamespace(callback=lambda domain, key: key.decode() in allowed[domain])
    authenticator = ThreadAuthenticator(context)
    authenticator.start()
    stack.callback(authenticator.stop)
    for domain in allowed:
        authenticator.configure_curve_callback(domain, allow_list)


def _bind(end: zmq.Socket, host: str, port: int, flag: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        address = str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])  # of a name that has both, IPv4
        end.ipv6 = ":" in address
        end.bind(_endpoint(address, port))
    except (OSError, UnicodeError, zmq.ZMQError) as error:
        advice = f"Choose another {flag}; it takes its port and the next."
        raise Error(f"Cannot listen on {format_address(host, port)}: {error}. {advice}") from None
    bound = end.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
    return _endpoint(socket.gethostname() if address in ("0.0.0.0", "::") else address, int(bound))


def _endpoint(host: str, port: int) -> str:
    return f"tcp://{format_address(host, port)}"


def _forward(front: zmq.Socket, back: zmq.Socket) -> None:
    with front, back, contextlib.suppress(zmq.ContextTerminated):
        while True:
            with contextlib.suppress(zmq.Again):  # libzmq's proxy gives up when a peer leaves at the wrong moment
                zmq.proxy(front, back)


def _advertise(control: FleetControl, notice: Broker, forwarding: list[threading.Thread]) -> None:
    last = None
    while all(thread.is_alive() for thread in forwarding):
        try:
            state = "A learner is connected" if control.report(notice) else "Waiting for a learner"
        except RedisDown:
            state = "Waiting for Redis to come back"
        if state != last:
            log.info(last := state)
        time.sleep(0.2)
    raise Error("The broker has stopped passing messages on. Start it again.")
