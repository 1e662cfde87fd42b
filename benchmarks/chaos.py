"""Training runs under random faults, each of which must end on the weights of a calm one.

The envs count their own steps and show the count in their observations. An audit of every recorded batch then finds
any step that was lost or repeated, without trusting rollmq's own books.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import psutil
import redis
from common import children, command, finish, free_address, iterations, last_json, until

import rollmq
from rollmq.brokers.control.redis_server import binary

SLOTS, HORIZON = 8, 32
STEP_SECONDS = 0.001  # so that faults often land in mid-order
PPO = {"set": {"epochs": 2}}
REPLAY = {"set": {"hidden": [32, 32], "warmup": 512, "buffer": 4096, "minibatch": 32, "updates_per_step": 0.02}}
TASKS = [{"push": 0.01, "padding": "x" * 20_000}, {"push": -0.01}]
RUNS = {
    "native PPO with tasks": ("Counting", PPO | {"engine": "native", "tasks": TASKS}),
    "torch PPO, recurrent, lag 2": (
        "Counting",
        {"engine": "torch", "lag": 2, "set": {"epochs": 1, "recurrent": "gru"}},
    ),
    "native PPO, agents, lag 1": ("Crowd", PPO | {"engine": "native", "lag": 1}),
    "native DQN, lag 1": ("Counting", REPLAY | {"engine": "native", "algo": "dqn", "lag": 1}),
    "torch DQN, agents": ("Crowd", REPLAY | {"engine": "torch", "algo": "dqn"}),
}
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
    """An observation ends with the slot, the agent's number and its count of steps in this episode."""

    def __init__(self, slot):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.slot, self.observation_space = slot, gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float32)

    def reset(self, seed=None, options=None):
        (obs, info), self.count = super().reset(seed=seed), 0
        self.push = (options or {}).get("push", 0)
        return np.float32([*obs, self.slot, 0, self.count]), info

    def step(self, action):
        (obs, *rest), self.count = super().step(action), self.count + 1
        time.sleep(STEP_SECONDS)
        return np.float32([*(obs + self.push), self.slot, 0, self.count]), *rest


class Crowd(pettingzoo.ParallelEnv):
    """Three CartPoles that begin at different times. The episode lasts until the last has fallen."""

    possible_agents = ("0", "1", "2")

    def __init__(self, slot):
        self.slot, self.poles = slot, {name: gymnasium.make("CartPole-v1") for name in self.possible_agents}

    def observation_space(self, agent):
        return gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float32)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def _enter(self, name):
        self.agents.append(name)
        self.counts[name] = 0
        return self._seen(name, self.poles[name].reset(seed=int(self.rng.integers(1 << 30)))[0])

    def _seen(self, name, obs):
        return np.float32([*obs, self.slot, int(name), self.counts[name]])

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.counts = [], {}
        return {"0": self._enter("0")}, {"0": {}}

    def step(self, actions):
        time.sleep(STEP_SECONDS)
        results = {}
        for name, action in actions.items():
            obs, *rest = self.poles[name].step(action)
            self.counts[name] += 1
            results[name] = self._seen(name, obs), *rest
            if rest[1] or rest[2]:
                self.agents.remove(name)
        if "0" in actions and (late := {2: "1", 5: "2"}.get(self.counts["0"])):
            results[late] = self._enter(late), 0.0, False, False, {}
        return tuple({name: result[part] for name, result in results.items()} for part in range(5))


def env_of(name):
    return f"{__file__}:{RUNS[name][0]}"


def learn(name, out, url):
    """Trains until the iteration that the file `last` beside `out` names, once there is one. Prints the summary."""
    fleet = {"redis": url, "workers": 0, "worker_timeout": 1.5, "connect_timeout": 120} if url else {"workers": 4}
    settings = {"envs": SLOTS, "horizon": HORIZON, "out": out, "resume": True, "record": True} | RUNS[name][1] | fleet
    last = Path(out).with_name("last")
    with contextlib.suppress(KeyboardInterrupt):
        training = rollmq.iterate(env_of(name), iterations=100_000, checkpoint_seconds=0.5, **settings)
        with contextlib.closing(training):
            done = (iteration.metrics["iteration"] for iteration in training)
            count = next(number for number in done if last.exists() and number >= int(last.read_text()))
        print(json.dumps(vars(rollmq.train(env_of(name), iterations=count, **settings)), default=str))


def audit(folder):
    """How many rows there are, and how many do not follow the one before of their slot and agent."""
    rows, expected, breaks = 0, collections.Counter(), 0
    for batch in rollmq.read(folder):
        rows += len(batch)
        ends = (batch["terminated"] | batch["truncated"]).tolist()
        for (slot, agent, count), ended in zip(batch["obs"][:, 4:].astype(int).tolist(), ends, strict=True):
            breaks += count != expected[slot, agent]
            expected[slot, agent] = 0 if ended else count + 1
    return rows, breaks


class Cluster:
    def __init__(self, folder, name, rng):
        port = free_address().split(":")[1]
        self.url, self.rng, self.log = f"redis://127.0.0.1:{port}", rng, Path(folder, "log")
        where = ["--redis", self.url, "--connect-timeout", 120]
        self.commands = {
            "Redis": [binary(), "--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", folder],
            "learner": [sys.executable, __file__, "--learn", name, f"{folder}/run", self.url],
            **{f"broker {i}": command("broker", *where) for i in range(2)},
            **{f"machine {i}": command("worker", env_of(name), *where) for i in range(2)},
        }
        self.processes = {}
        for part in self.commands:
            self.start(part)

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


def storm(name, faults, rng):
    """One run under faults, and then the same run without."""
    struck, started = collections.Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        run, best = f"{folder}/run", 0
        with contextlib.closing(Cluster(folder, name, rng)) as cluster:
            for number, kind in enumerate(rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)):
                # A quarter land on the fault before. Not segfaults: three on one episode give it up, by design.
                if number == 0 or kind == "worker segfaults" or rng.random() < 0.75:
                    until(lambda: cluster.check() or iterations(run) >= best + 2, "progress")  # noqa: B023
                time.sleep(rng.uniform(0, 0.1))
                best = max(best, iterations(run))
                print(f"{name}, fault {number + 1} at iteration {best}: {kind}", flush=True)
                cluster.inject_fault(kind)
                struck[kind] += 1
            Path(folder, "next").write_text(str(last := iterations(run) + 20))
            Path(folder, "next").rename(Path(folder, "last"))
            until(lambda: cluster.check() or cluster.processes["learner"].poll() is not None, "the end", 600)
            stormy = json.loads(cluster.processes["learner"].stdout.read())
        seconds = round(time.monotonic() - started)
        calm = last_json([sys.executable, __file__, "--learn", name, f"{folder}/calm", ""])
        (rows, breaks), (calm_rows, _) = audit(run), audit(f"{folder}/calm")
    figures = {"seconds": seconds, "iterations": last, "rows": rows, "calm_rows": calm_rows, "out_of_sequence": breaks}
    figures |= {"weights_sha256": stormy["weights_sha256"], "calm_weights_sha256": calm["weights_sha256"]}
    print(json.dumps(figures := figures | {"inexact_reasons": stormy["inexact_reasons"]}), flush=True)
    return struck, figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="over all runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parallel", type=int, default=1, help="how many runs go on at one time")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS, metavar="RUN")
    parser.add_argument("--learn", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    # A background job ignores Ctrl-C, and so would a learner that it has just started.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if options.learn:
        return learn(*options.learn)
    struck, runs, targets = collections.Counter(), {}, {}
    each = options.faults // len(options.only)
    with ThreadPoolExecutor(options.parallel) as pool:
        results = pool.map(lambda name: storm(name, each, random.Random(f"{options.seed} {name}")), options.only)
    for name, (faults, run) in zip(options.only, results, strict=True):
        struck, runs[name] = struck + faults, run
        is_calm = run["weights_sha256"] == run["calm_weights_sha256"] and not run["inexact_reasons"]
        targets[f"{name}: the calm run's weights"] = is_calm
        targets[f"{name}: each step once"] = run["rows"] == run["calm_rows"] > 0 and not run["out_of_sequence"]
    finish("chaos", {"faults": dict(struck), "runs": runs}, targets | {"1,000 faults": struck.total() >= 1000})


if __name__ == "__main__":
    main()
