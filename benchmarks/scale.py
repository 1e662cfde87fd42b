"""What a fleet of 10 to 10,000 workers costs the learner, Redis and a broker.

All workers run on this machine, so an iteration is begun at a fixed period, as it would be by simulators on machines of
their own. Each part can be measured alone, and the others' figures are then kept: scale.py [PART...]
"""

import contextlib
import itertools
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import redis
from common import command, finish, free_address, spread, until
from simulated_workers import Simulated, StandIn, run_host

from rollmq.brokers.control.redis_server import binary

HOSTS, HORIZON = 2, 8
# For each part: the kind of worker, their number, the seconds of an iteration, the rounds, and --worker-timeout.
PARTS = {
    "10": (StandIn, 10, 3.0, 9, 10),
    "100": (StandIn, 100, 3.0, 9, 10),
    "1000": (StandIn, 1000, 3.0, 9, 10),
    "simulated-1000": (Simulated, 1000, 3.0, 9, 10),
    "simulated-10000": (Simulated, 10_000, 6.0, 3, 40),
}


def measure(kind, size, period, rounds, timeout):
    import rollmq

    with contextlib.ExitStack() as stack:

        def start(*words):
            process = stack.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL))
            stack.callback(process.terminate)
            return psutil.Process(process.pid)

        url = f"redis://{(address := free_address())}"
        options = "--bind", "127.0.0.1", "--port", address.split(":")[1], "--save", "", "--maxclients", "15000"
        parts = {"redis": start(binary(), *options, "--tcp-backlog", "4096")}
        parts |= {"broker": start(*command("broker", "--redis", url)), "learner": psutil.Process()}
        sampler = stack.enter_context(rollmq.Sampler(redis=url, envs=size, wait=40, worker_timeout=timeout))
        for host in range(HOSTS):
            fleet = multiprocessing.get_context("spawn").Process(target=run_host, args=(kind, url, host, size // HOSTS))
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
        for _ in range(rounds):
            began = time.monotonic()
            version = sampler.publish(policy)
            batch = sampler.collect(size * HORIZON)
            resyncs.append(1000 * (time.monotonic() - began))
            assert set(batch["version"].tolist()) == {version} and len(set(batch["slot"].tolist())) == size
            time.sleep(max(began + period - time.monotonic(), 0))
        costs = {name: round((value - before[name]) / rounds, 1) for name, value in counters().items()}
        costs["learner_megabytes"] = round(parts["learner"].memory_info().rss / 1e6)
        extra = {"resync_range_ms": spread(resyncs, 1), "redis_clients": server.info("clients")["connected_clients"]}
        return costs | {"resync_ms": round(statistics.median(resyncs), 1)} | extra


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    found = json.loads((Path(__file__).parent / "results/scale.json").read_text())["each_iteration"]
    for part in sys.argv[1:] or PARTS:
        found[part] = measure(*PARTS[part])
    named = ("resync_ms", "redis_commands", "broker_cpu_ms", "learner_cpu_ms")
    steps = [(found[a], found[b]) for a, b in itertools.pairwise(("10", "100", "1000"))]
    growth = {name: [round(large[name] / small[name] / 10, 2) for small, large in steps] for name in named}
    targets = {f"{name} grows no faster than the fleet": max(growth[name]) <= 1 for name in named}
    for part in [part for part in ("1000", "simulated-1000") if part in found]:
        targets |= {f"{part}: {name} under 300": found[part][name] < 300 for name in ("learner_cpu_ms", "resync_ms")}
    finish("scale", {"each_iteration": found, "growth_over_the_fleets": growth}, targets)


if __name__ == "__main__":
    main()
