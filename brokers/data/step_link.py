"""The learner's end of the path on which requests go to workers, and their replies come back."""

import contextlib
import logging

import zmq

from rollmq.brokers.data.name_lookup import has_only_ipv6
from rollmq.brokers.data.sockets import connect_to_broker, open_socket
from rollmq.brokers.security.credentials import Credentials
from rollmq.schemas.errors import ProtocolError

log = logging.getLogger("rollmq")


class StepLink:
    """On each of its sockets, a message is a worker's routing id and then the data."""

    def __init__(self, own_address: str, keys: Credentials | None = None) -> None:
        """The run's own workers connect to `own_address`, if there is one, and all others to a broker's relay."""
        self._context, self._keys, self._poller = zmq.Context(), keys, zmq.Poller()
        self._sockets: dict[tuple[str, str, bool], zmq.Socket] = {}  # by address, key and use of IPv6
        self._brokers: dict[str, str] = {}
        self._heard_on: dict[str, zmq.Socket] = {}  # by worker
        self._own: list[zmq.Socket] = []
        if own_address:
            self._own.append(own := open_socket(self._context, zmq.ROUTER))
            own.router_handover = 1
            own.bind(own_address)
            self._poller.register(own, zmq.POLLIN)

    def connect(self, brokers: dict[str, str]) -> None:
        """Each address comes with its broker's public key, if it has one."""
        self._brokers, routes = brokers, {(address, key, has_only_ipv6(address)) for address, key in brokers.items()}
        for route in self._sockets.keys() - routes:
            self._poller.unregister(socket := self._sockets.pop(route))
            self._heard_on = {worker: one for worker, one in self._heard_on.items() if one is not socket}
            socket.close()
        for address, key, ipv6 in routes - self._sockets.keys():
            socket = self._sockets[address, key, ipv6] = open_socket(self._context, zmq.DEALER)
            self._poller.register(socket, zmq.POLLIN)
            try:
                connect_to_broker(socket, address, self._keys if key else None, ipv6)
            except ProtocolError as error:
                log.warning("Ignored a peer: %s", error)

    def send(self, worker: str, data: bytes) -> None:
        """Where the worker last answered, and if it has not answered since, everywhere. Others drop the message."""
        if not (known := self._heard_on.pop(worker, None)):
            self.connect(self._brokers)  # a name may have been found since
        for socket in [known] if known else [*self._own, *self._sockets.values()]:
            with contextlib.suppress(zmq.Again):
                socket.send_multipart((worker.encode(), data), zmq.NOBLOCK)

    def receive(self, wait: float) -> list[tuple[str, memoryview]]:
        messages = []
        for socket, _ in self._poller.poll(int(wait * 1000)):
            frames = socket.recv_multipart(copy=False)
            if len(frames) == 2:
                worker = frames[0].bytes.decode(errors="replace")
                self._heard_on[worker] = socket
                messages.append((worker, frames[1].buffer))
        return messages

    def close(self) -> None:
        self._context.destroy()
