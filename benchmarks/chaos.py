"""A training run under random faults, which must end on the weights of a calm one.

The env counts its own steps and shows the count in its observation. An audit of every batch that reaches the learner
then finds any step that was lost or repeated, without trusting rollmq's own books.
"""

import argparse
import collections
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import redis
from common import children, command, finish, free_address, iterations, last_json, until

from rollmq.brokers.control.redis_server import binary

ENV, SLOTS, HORIZON = f"{__file__}:Counting", 8, 64
WEIGHTS = {
    "worker killed": 20,
    "worker segfaults": 8,
    "worker leaves": 10,
    "worker frozen": 10,
    "worker's machine lost": 5,
    "broker killed": 18,
    "Redis killed": 10,
    "Redis emptied": 9,
    "learner killed": 7,
    "learner interrupted": 3,
}


class Counting(gymnasium.Wrapper):
    def __init__(self, slot):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.slot, self.observation_space = slot, gymnasium.spaces.Box(-np.inf, np.inf, (6,), np.float32)

    def reset(self, **options):
        (obs, info), self.count = super().reset(**options), 0
        return np.float32([*obs, self.slot, self.count]), info

    def step(self, action):
        (obs, *rest), self.count = super().step(action), self.count + 1
        time.sleep(0.0001)  # so that faults often land in mid-order
        return np.float32([*obs, self.slot, self.count]), *rest


def learn(out, count, url):
    """Trains, and notes the env's own counts from each batch."""
    import rollmq

    def audited(self, *arguments, collect=rollmq.Sampler.collect):
        batch = collect(self, *arguments)
        rows = np.column_stack([batch["obs"][:, 4:], batch["terminated"] | batch["truncated"]])
        Path(out, f"audit-{self.version:06}.json").write_text(json.dumps(rows.astype(int).tolist()))
        return batch

    rollmq.Sampler.collect = audited
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fleet = {"redis": url, "workers": 0, "worker_timeout": 1.5, "connect_timeout": 120} if url else {}
    settings = {"envs": SLOTS, "horizon": HORIZON, "iterations": int(count), "set": {"epochs": 2}}
    with contextlib.suppress(KeyboardInterrupt):
        print(json.dumps(vars(rollmq.train(ENV, out=out, resume=True, checkpoint_seconds=0.5, **settings, **fleet))))


def audit(folder):
    """Each slot's steps, and how many steps did not follow the one before."""
    steps, expected, breaks = collections.Counter(), collections.Counter(), 0
    for path in sorted(Path(folder).glob("audit-*.json")):
        for slot, count, ended in json.loads(path.read_text()):
            steps[slot] += 1
            breaks += count != expected[slot]
            expected[slot] = 0 if ended else count + 1
    return [steps[slot] for slot in range(SLOTS)], breaks


class Cluster:
    def __init__(self, folder, count, rng):
        port = free_address().split(":")[1]
        self.url, self.rng, self.log = f"redis://127.0.0.1:{port}", rng, Path(folder, "log")
        where = ["--redis", self.url, "--connect-timeout", 120]
        self.commands = {
            "Redis": [binary(), "--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", folder],
            "learner": [sys.executable, __file__, "--learn", f"{folder}/run", str(count), self.url],
            **{f"broker {i}": command("broker", *where) for i in range(2)},
            **{f"machine {i}": command("worker", ENV, *where) for i in range(2)},
        }
        self.processes = {}
        for name in self.commands:
            self.start(name)

    def start(self, name):
        with self.log.open("a") as log:
            output = subprocess.PIPE if name == "learner" else subprocess.DEVNULL
            self.processes[name] = subprocess.Popen(self.commands[name], stdout=output, stderr=log)

    def restart(self, name, number=signal.SIGKILL):
        self.processes[name].send_signal(number)
        self.processes[name].wait()
        time.sleep(self.rng.uniform(0, 0.5))
        self.start(name)

    def inject_fault(self, kind):
        machine = f"machine {self.rng.randrange(2)}"
        worker = until(lambda: children(self.processes[machine].pid, "rollmq.workers"), "a worker")[0]
        numbers = {"killed": signal.SIGKILL, "segfaults": signal.SIGSEGV, "leaves": signal.SIGTERM}
        victim, _, what = kind.rpartition(" ")
        if kind == "worker frozen":
            worker.suspend()
            time.sleep(self.rng.uniform(0.2, 2.5))  # sometimes past its lease, sometimes not
            worker.resume()
        elif victim == "worker":
            worker.send_signal(numbers[what])
        elif kind == "worker's machine lost":
            self.processes[machine].kill()
            worker.kill()
            self.restart(machine)
        elif kind == "Redis emptied":
            with redis.Redis.from_url(self.url) as client:
                until(lambda: self._answers(client), "Redis")
                client.flushall()
        else:
            name = f"broker {self.rng.randrange(2)}" if victim == "broker" else victim
            self.restart(name, numbers.get(what, signal.SIGINT))

    @staticmethod
    def _answers(client):
        with contextlib.suppress(redis.ConnectionError):
            return client.ping()

    def check(self):
        for name, process in self.processes.items():
            if process.poll():
                sys.exit(f"The {name} failed:\n{self.log.read_text()[-4000:]}")

    def close(self):
        for process in self.processes.values():
            process.terminate()
        psutil.wait_procs([psutil.Process(p.pid) for p in self.processes.values() if p.poll() is None], 30)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learn", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.learn:
        return learn(*options.learn)
    rng, count, struck, started = (
        random.Random(options.seed),
        10 * options.faults,
        collections.Counter(),
        time.monotonic(),
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Cluster(folder, count, rng)) as cluster:
        run, best = f"{folder}/run", 0
        for number, kind in enumerate(rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=options.faults)):
            # A quarter of the faults land on the one before. Not segfaults: three on one episode give it up, by design.
            if number == 0 or kind == "worker segfaults" or rng.random() < 0.75:
                until(lambda: cluster.check() or iterations(run) >= best + 2, "progress")  # noqa: B023
            time.sleep(rng.uniform(0, 0.1))
            if cluster.processes["learner"].poll() is not None:
                break
            best = max(best, iterations(run))
            print(f"{number + 1:4} at iteration {best}: {kind}", flush=True)
            cluster.inject_fault(kind)
            struck[kind] += 1
        until(lambda: cluster.check() or cluster.processes["learner"].poll() is not None, "the end", 600)
        stormy = json.loads(cluster.processes["learner"].stdout.read())
        seconds, (steps, breaks) = round(time.monotonic() - started), audit(run)
        calm = last_json([sys.executable, __file__, "--learn", f"{folder}/calm", str(count), ""])
    figures = {"faults": dict(struck), "seconds": seconds, "steps_of_each_slot": steps, "steps_out_of_sequence": breaks}
    figures |= {"weights_sha256": stormy["weights_sha256"], "calm_weights_sha256": calm["weights_sha256"]}
    targets = {
        "at least 200 faults": struck.total() >= 200,
        "the calm run's weights": stormy["weights_sha256"] == calm["weights_sha256"] and stormy["bit_exact"],
        "each step once": steps == [count * HORIZON] * SLOTS and not breaks,
    }
    finish("chaos", figures, targets)


if __name__ == "__main__":
    main()
