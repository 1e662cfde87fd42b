"""Simulators that own their loop, and a bare connection to a gateway."""

import base64
import contextlib
import gzip
import json
import socket
import threading

import numpy as np
import onnxruntime

import rollmq
from support.processes import until

PAIR = {"observation": {"type": "box", "shape": [2]}, "action": {"type": "discrete", "n": 3}}


def external(**settings):
    return rollmq.Sampler(**{"external": True, "spaces_from": PAIR, "listen": "127.0.0.1:0"} | settings)


@contextlib.contextmanager
def collecting(sampler, steps):
    """A gateway serves once a batch is wanted. The list gets that batch."""
    batches = []
    thread = threading.Thread(target=lambda: batches.append(sampler.collect(steps, timeout=60)), daemon=True)
    thread.start()
    yield batches
    thread.join()


def opened(sampler, steps=10**6):
    with contextlib.suppress(rollmq.Timeout):
        sampler.collect(steps, timeout=0.01)
    return sampler


def gateway_of(sampler):
    return until(lambda: sampler._sampler.collector.coordinator.membership.gateways)[0].identity.pid


@contextlib.contextmanager
def running(*loops):
    """Each loop gets an event that says when to stop. What one raises is raised here."""
    stop, errors = threading.Event(), []

    def run(loop):
        try:
            loop(stop)
        except BaseException as error:
            errors.extend([] if stop.is_set() and isinstance(error, rollmq.Error | OSError) else [error])

    threads = [threading.Thread(target=run, args=(loop,), daemon=True) for loop in loops]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(30)
        if errors:
            raise errors[0]


def counter(client, name, stop, log=None):
    """Episodes of five steps, whose observation is `name` and a count of all steps. The reward is the action."""
    count = 0
    while not stop.is_set():
        episode = client.start_episode()
        for _ in range(5):
            action = client.get_action(episode, [name, count])
            if log is not None:
                log[name, count] = action
            client.add_reward(episode, action)
            count += 1
        client.end_episode(episode, [name, count])


class RawClient:
    def __init__(self, address, client=None, **hello):
        host, port = address.split(":")
        self.socket, self.number = socket.create_connection((host, int(port)), 60), 0
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.welcome = client and self.ask({"type": "HELLO", "protocol": 1, "client": client} | hello)

    def send(self, message):
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        self.socket.sendall(b"%08d%b" % (len(body), body))

    def read(self):
        header = self.file.read(8)
        return json.loads(self.file.read(int(header))) if header else None

    def ask(self, message):
        self.send(message)
        return self.read()

    def events(self, *events):
        self.number += 1
        return self.ask({"type": "EVENTS", "number": self.number, "events": events})["results"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()


def rllink_network(state):
    session = onnxruntime.InferenceSession(gzip.decompress(base64.b64decode(state["onnx_file"])))
    return lambda obs: session.run(None, {"onnx::Gemm_0": np.float32([obs])})[0][0]


def hang_up(client):
    """Ends a call that is waiting for a learner which has gone."""

    def refuse(*_):
        raise rollmq.Error("hung up")

    client._requests._connection.lost = client._requests._connection.connect = refuse
    with contextlib.suppress(AttributeError, OSError):
        client._requests._connection._socket.shutdown(socket.SHUT_RDWR)


def counting(address, name, log=None, **options):
    def loop(stop):
        with rollmq.Client(address, **options) as client:
            threading.Thread(target=lambda: stop.wait() and hang_up(client), daemon=True).start()
            counter(client, name, stop, log)

    return loop
