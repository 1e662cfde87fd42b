"""What a fleet of 10, 100 and 1,000 workers costs the learner, Redis and a broker.

A stand-in is a worker's own service loop on a thread, with its own connections, policy session and one CartPole. All
share this machine, so an iteration is begun at a fixed period, as it would be by simulators on machines of their own.
"""

import contextlib
import itertools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import threading
import time

import psutil
import redis
from common import ENV, command, finish, free_address, spread, until

from rollmq.brokers.server import binary
from rollmq.workers.launch import Launch, env_source
from rollmq.workers.service import Service

SIZES, HOSTS, HORIZON, PERIOD, ROUNDS = (10, 100, 1000), 2, 8, 5.0, 7


def stand_ins(url, host, count):
    def work(service):
        while service._patient():
            service._turn()

    os.nice(10)  # the parts that are measured come first
    sys.setswitchinterval(0.05)
    for number in range(count):
        launch = Launch(env_source(ENV), url, "default", max_slots=1, name=f"{host}-{number}")
        threading.Thread(target=work, args=(Service(launch),)).start()
    threading.Event().wait()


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
        sampler = stack.enter_context(rollmq.Sampler(redis=url, envs=size, worker_timeout=60))
        for host in range(HOSTS):
            fleet = multiprocessing.get_context("spawn").Process(target=stand_ins, args=(url, host, size // HOSTS))
            fleet.start()
            stack.callback(fleet.kill)
        server = stack.enter_context(redis.Redis.from_url(url))
        policy = rollmq.Policy(sampler.observation_space, sampler.action_space)
        sampler.publish(policy)
        sampler.collect(size * HORIZON)
        until(lambda: len(sampler._collector.coordinator.members) == size, "the fleet")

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
