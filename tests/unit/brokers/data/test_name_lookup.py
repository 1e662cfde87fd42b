"""Nobody waits for a name server."""

import socket
import threading

from rollmq.brokers.data import name_lookup, receiver
from support.processes import until


def test_a_receiver_does_not_wait_for_a_name_and_connects_anew_once_it_is_known(monkeypatch):
    may_answer, connections = threading.Event(), []
    monkeypatch.setattr(name_lookup, "getaddrinfo", lambda *_: may_answer.wait(20) and [(socket.AF_INET6,)])
    monkeypatch.setattr(receiver, "connect_to_broker", lambda *arguments: connections.append(arguments[-1]))
    monkeypatch.setattr("zmq.Socket.disconnect", lambda *_: connections.append("left"))
    end, brokers = receiver.Receiver(0), {"tcp://slow.invalid:1": ""}
    end.connect(brokers)
    assert connections == [False]
    may_answer.set()
    until(lambda: end.connect(brokers) or connections == [False, "left", True])
    end.close()


def test_numbers_are_not_looked_up(monkeypatch):
    monkeypatch.setattr(name_lookup, "threading", None)
    addresses = "tcp://[::1]:5555", "tcp://127.0.0.1:5555", "ipc://folder/steps"
    assert list(map(name_lookup.has_only_ipv6, addresses)) == [True, False, False]
