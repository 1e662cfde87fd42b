"""A worker's end of the data plane."""

import itertools
import math
import time
from collections.abc import Sequence

import zmq
from zmq.utils.monitor import recv_monitor_message

from rollmq.brokers.data.name_lookup import has_only_ipv6
from rollmq.brokers.data.sockets import connect_to_broker, open_socket, validation_error
from rollmq.brokers.security.credentials import Credentials
from rollmq.schemas.errors import Error


class Sender:
    """It is connected to one broker at a time."""

    def __init__(self, keys: Credentials | None = None, own: str = "") -> None:
        """`own` is the private address of the learner that started this worker, which needs no key."""
        self._context, self._keys, self._own = zmq.Context(), keys, own
        self._socket: zmq.Socket | None = None
        self._refusals: zmq.Socket | None = None
        self._route: tuple[str, int, str, bool] | None = None
        self._monitors = itertools.count()
        self._poller = zmq.Poller()  # has the socket if that leads to a relay

    def connect(self, address: str, attempt: int, key: str = "", name: str = "") -> None:
        """A new address or attempt discards what is queued, so that resent messages never pile up.

        With its routing id as `name`, a worker connects to a relay, from which it can also receive.
        """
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
        if self._route != (route := (address, attempt, name, ipv6 := has_only_ipv6(address))):
            if address != self._own and (problem := validation_error(address, key, self._keys)):
                raise Error(f"This worker cannot join: {problem}.")
            self._disconnect()
            self._socket = open_socket(self._context, zmq.DEALER if name else zmq.PUSH)
            self._route = route
            if name:
                self._socket.routing_id = name.encode()
                self._poller.register(self._socket, zmq.POLLIN)
            if key:
                place = f"inproc://refusals-{next(self._monitors)}"
                self._refusals = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH, place)
            connect_to_broker(self._socket, address, self._keys if key else None, ipv6)

    def _disconnect(self) -> None:
        if self._socket and self._refusals:
            self._socket.disable_monitor()
            self._refusals.close(0)
        if self._socket:
            self._socket.close()
        self._poller = zmq.Poller()
        self._socket = self._refusals = None

    def send(self, frames: Sequence[bytes | memoryview]) -> bool:
        assert self._socket is not None
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return False
        return True

    def receive(self, wait: float) -> bytes | None:
        if not (self._socket and self._socket in self._poller):
            time.sleep(wait)
            return None
        return self._socket.recv() if self._poller.poll(math.ceil(wait * 1000)) else None

    def close(self) -> None:
        self._disconnect()
        self._context.destroy()
