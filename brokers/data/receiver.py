"""The learner's end of the data plane."""

from collections.abc import Mapping

import zmq

from rollmq.brokers.data.name_lookup import has_only_ipv6
from rollmq.brokers.data.sockets import connect_to_broker, open_socket
from rollmq.brokers.security.credentials import Credentials


class Receiver:
    """It is connected to every broker."""

    def __init__(self, wake_fd: int, keys: Credentials | None = None) -> None:
        self._context, self._keys = zmq.Context(), keys
        self._socket = open_socket(self._context, zmq.PULL)
        self._routes: set[tuple[str, str, bool]] = set()
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(wake_fd, zmq.POLLIN)

    def connect(self, brokers: Mapping[str, str]) -> None:
        """Each address comes with its broker's public key, if it has one."""
        routes = {(address, key, has_only_ipv6(address)) for address, key in brokers.items()}
        for route in self._routes - routes:
            self._routes.remove(route)
            self._socket.disconnect(route[0])
        for address, key, ipv6 in routes - self._routes:
            connect_to_broker(self._socket, address, self._keys if key else None, ipv6)
            self._routes.add((address, key, ipv6))

    def receive(self, wait: float) -> list[memoryview] | None:
        """One message's frames; None after `wait` seconds, or as soon as `wake_fd` is readable."""
        if self._socket not in dict(self._poller.poll(int(wait * 1000))):
            return None
        frames = [self._socket.recv(copy=False)]
        while frames[-1].more:  # `recv_multipart` asks the socket, which takes longer
            frames.append(self._socket.recv(copy=False))
        return [frame.buffer for frame in frames]

    def close(self) -> None:
        self._context.destroy()
