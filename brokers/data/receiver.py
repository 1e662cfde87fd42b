"""The learner's end of the data plane."""

from collections.abc import Mapping

import zmq

from rollmq.brokers.data.sockets import connect_to_broker, open_socket
from rollmq.brokers.security.credentials import Credentials


class Receiver:
    """It is connected to every broker."""

    def __init__(self, wake_fd: int, keys: Credentials | None = None) -> None:
        self._context, self._keys = zmq.Context(), keys
        self._socket = open_socket(self._context, zmq.PULL)
        self._brokers: dict[str, str] = {}
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(wake_fd, zmq.POLLIN)

    def connect(self, brokers: Mapping[str, str]) -> None:
        """Each address comes with its broker's public key, if it has one."""
        for address, _ in self._brokers.items() - brokers.items():
            del self._brokers[address]
            self._socket.disconnect(address)
        for address, key in brokers.items() - self._brokers.items():
            connect_to_broker(self._socket, address, self._keys if key else None)
            self._brokers[address] = key

    def receive(self, wait: float) -> list[memoryview] | None:
        """One message's frames; None after `wait` seconds, or as soon as `wake_fd` is readable."""
        if self._socket not in dict(self._poller.poll(int(wait * 1000))):
            return None
        return [frame.buffer for frame in self._socket.recv_multipart(copy=False)]

    def close(self) -> None:
        self._context.destroy()
