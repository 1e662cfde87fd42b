"""What a fleet of 10, 100 and 1,000 workers costs the learner, Redis and a broker.

A stand-in is a worker's own protocol and rollout loop, with one CartPole, a connection to Redis and one to the broker.
Those of a host take turns in one process, and share its policy. All run on this machine, so an iteration is begun at a
fixed period, as it would be by simulators on machines of their own.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
import resource
import selectors
import statistics
import subprocess
import time

import psutil
import redis
import zmq
from common import ENV, command, finish, free_address, spread, until

from rollmq.brokers.control.redis_keys import Keys
from rollmq.brokers.control.redis_messaging import FleetControl
from rollmq.brokers.control.redis_server import binary
from rollmq.brokers.data.sender import Sender
from rollmq.schemas.wire import messages
from rollmq.workers import protocol
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.inference.onnx_network import OnnxNetwork
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.supervision.watchdog import Watchdog

SIZES, HOSTS, HORIZON, PERIOD, ROUNDS = (10, 100, 1000), 2, 8, 3.0, 9


def stand_in(name, url, control, fetch, context):
    """It does what workers/service.py does, and yields its socket where that would wait for Redis."""

    def rollout(spec):
        return Rollout(spec, InlinePool(resolve(ENV, {}), spec, Watchdog()))

    def network(key):
        return (graph := fetch(key)) and OnnxNetwork(graph)

    worker = protocol.Worker(messages.Identity(name, "stand-in", os.getpid(), ENV, max_slots=1), rollout, network)
    (sender := Sender())._context = context
    link, keys = redis.Connection(**redis.connection.parse_url(url), protocol=2), Keys("default")
    cursors = dict.fromkeys((keys.key("board").encode(), keys.key("plan", name).encode()), b"0")
    while True:
        if session := worker.session:
            while session.work(0.1, time.monotonic):
                pass
            if broker := session.outbox.choose_broker(session.run_state.brokers):
                sender.connect(broker, session.outbox.attempt)
                session.outbox.send(sender.send)
            if report := session.report(time.monotonic()):
                control.report(report)
        wait = min((session.run_state.heartbeat if session else messages.HEARTBEAT_SECONDS) / 2, 2.0)
        link.send_command("XREAD", "BLOCK", int(1000 * wait), "STREAMS", *cursors, *cursors.values())
        yield link._sock
        for key, entries in link.read_response() or ():
            cursors[key], (_, data) = entries[-1]
            worker.receive(messages.decode(data))


def stand_ins(url, host, count):
    os.nice(10)  # the parts that are measured come first
    control, selector, context = FleetControl(url, "default"), selectors.DefaultSelector(), zmq.Context()
    fetch = functools.lru_cache(2)(control.policy)
    for number in range(count):
        loop = stand_in(f"{host}-{number}", url, control, fetch, context)
        selector.register(next(loop), selectors.EVENT_READ, loop)
    while True:
        for key, _ in selector.select():
            next(key.data)


def measure(size):
    import rollmq

    with contextlib.ExitStack() as stack:

        def start(*words):
            process = stack.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL))
            stack.callback(process.terminate)
            return psutil.Process(process.pid)

        url = f"redis://{(address := free_address())}"
        parts = {"redis": start(binary(), "--bind", "127.0.0.1", "--port", address.split(":")[1], "--save", "")}
        parts |= {"broker": start(*command("broker", "--redis", url)), "learner": psutil.Process()}
        sampler = stack.enter_context(rollmq.Sampler(redis=url, envs=size, wait=40))
        for host in range(HOSTS):
            fleet = multiprocessing.get_context("spawn").Process(target=stand_ins, args=(url, host, size // HOSTS))
            fleet.start()
            stack.callback(fleet.kill)
        server = stack.enter_context(redis.Redis.from_url(url))
        policy = rollmq.Policy(sampler.observation_space, sampler.action_space)
        sampler.publish(policy)
        sampler.collect(size * HORIZON)
        until(lambda: len(sampler._sampler.collector.coordinator.membership.workers) == size, "the fleet")

        def counters():
            stats = server.info("stats")
            cpu = {f"{name}_cpu_ms": 1000 * sum(part.cpu_times()[:2]) for name, part in parts.items()}
            return cpu | {
                "redis_commands": stats["total_commands_processed"],
                "redis_kb_out": stats["total_net_output_bytes"] / 1000,
            }

        before, resyncs = counters(), []
        for _ in range(ROUNDS):
            began = time.monotonic()
            version = sampler.publish(policy)
            batch = sampler.collect(size * HORIZON)
            resyncs.append(1000 * (time.monotonic() - began))
            assert set(batch["version"].tolist()) == {version} and len(set(batch["slot"].tolist())) == size
            time.sleep(max(began + PERIOD - time.monotonic(), 0))
        costs = {name: round((value - before[name]) / ROUNDS, 1) for name, value in counters().items()}
        extra = {"resync_range_ms": spread(resyncs, 1), "redis_clients": server.info("clients")["connected_clients"]}
        return costs | {"resync_ms": round(statistics.median(resyncs), 1)}, extra


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    found = {size: measure(size) for size in SIZES}
    growth = {
        name: [round(found[b][0][name] / found[a][0][name] * a / b, 2) for a, b in itertools.pairwise(SIZES)]
        for name in found[SIZES[0]][0]
    }
    named = ("resync_ms", "redis_commands", "broker_cpu_ms", "learner_cpu_ms")
    finish(
        "scale",
        {"each_iteration": {size: a | b for size, (a, b) in found.items()}, "growth_over_the_fleets": growth},
        {f"{name} grows no faster than the fleet": max(growth[name]) <= 1 for name in named},
    )


if __name__ == "__main__":
    main()
