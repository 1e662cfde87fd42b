"""Steps per second of rollmq's vector envs beside AsyncVectorEnv and SubprocVecEnv, and what a round trip adds.

Every contestant steps the same env objects with ready-made actions, in a process of its own, and they take turns.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from common import WORKERS, command, finish, free_address, last_json, spread
from contestants import work

WORKLOADS = ("physics", "pixels", "cheap")
# Each library's best counts. SyncVectorEnv, which has one core, is there for scale.
SETUPS = {
    "rollmq": ("VectorEnv", "SB3VecEnv"),
    "AsyncVectorEnv": ("shared-memory", "shared-memory-no-copy", "pipes"),
    "SubprocVecEnv": ("fork",),  # the other start methods step in the same way
    "SyncVectorEnv": ("no-copy",),
}
PAIRS = [(ours, peer) for ours in SETUPS["rollmq"] for peer in ("AsyncVectorEnv", "SubprocVecEnv")]
ADDED_MS = 0.5
RECORD = Path(__file__).parent / "results/vector_envs.json"


def vector_env(library, setup, make, count):
    if library == "rollmq":
        import rollmq

        return getattr(rollmq, setup)(make, envs=count, workers=WORKERS)
    if library == "SubprocVecEnv":
        from stable_baselines3.common.vec_env import SubprocVecEnv

        return SubprocVecEnv([make] * count, setup)
    copy = "no-copy" not in setup
    if library == "SyncVectorEnv":
        return gymnasium.vector.SyncVectorEnv([make] * count, copy=copy)
    return gymnasium.vector.AsyncVectorEnv([make] * count, shared_memory=setup != "pipes", copy=copy, context="fork")


def step_times(envs, seconds):
    """After a warm-up, in which rollmq also checks whether its envs share state."""
    space = getattr(envs, "single_action_space", envs.action_space)
    actions = [np.array([space.sample() for _ in range(envs.num_envs)]) for _ in range(50)]
    envs.reset()
    for action in actions:
        envs.step(action)
    times, deadline = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline:
        envs.step(actions[len(times) % len(actions)])
        times.append(time.perf_counter() - started)
    return times


def rate(library, setup, workload, seconds):
    with contextlib.closing(vector_env(library, setup, getattr(work, workload), work.SLOTS[workload])) as envs:
        return envs.num_envs / statistics.mean(step_times(envs, seconds))


def added_ms(seconds):
    """The median step of one CartPole on a worker, less that of one in this process."""
    import rollmq
    from rollmq.brokers.control.redis_server import binary

    def median_ms(make):
        with contextlib.closing(make()) as envs:
            return 1000 * statistics.median(step_times(envs, seconds))

    here = median_ms(partial(gymnasium.vector.SyncVectorEnv, [work.cheap]))
    local = median_ms(partial(rollmq.VectorEnv, "CartPole-v1", envs=1))
    host, port = free_address().split(":")
    url = f"redis://{host}:{port}"
    with contextlib.ExitStack() as stack:
        server = [binary(), "--bind", host, "--port", port, "--save", ""]
        for words in (server, command("broker", "--redis", url), command("worker", "CartPole-v1", "--redis", url)):
            process = stack.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
            stack.callback(process.terminate)
        relayed = median_ms(partial(rollmq.VectorEnv, envs=1, redis=url))
    return {"local worker": local - here, "through a broker": relayed - here}


def compare(workload, options):
    """The first round tries each setup of the other libraries, and the later ones repeat the best."""

    def run(library, setup):
        return last_json([sys.executable, __file__, "--one", library, setup, workload, "--seconds", options.seconds])

    tried = {library: {setup: run(library, setup) for setup in setups} for library, setups in SETUPS.items()}
    best = {library: max(found, key=found.get) for library, found in tried.items()}
    rates = {(library, setup): [found[setup]] for library, found in tried.items() for setup in found}
    rates = {key: found for key, found in rates.items() if key[0] == "rollmq" or key[1] == best[key[0]]}
    for _ in range(options.rounds - 1):
        for key, found in rates.items():
            found.append(run(*key))
    ratios = {
        f"{ours} to {peer}": spread(np.divide(rates["rollmq", ours], rates[peer, best[peer]]).tolist())
        for ours, peer in PAIRS
    }
    figures = {"steps_per_second": {" ".join(key): spread(found, 0) for key, found in rates.items()}, "ratios": ratios}
    print(workload, json.dumps(figures), file=sys.stderr)
    return figures


def targets_of(figures):
    targets = {
        f"a round trip adds under {ADDED_MS} ms ({path})": added["median"] < ADDED_MS
        for path, added in figures.get("trip", {}).items()
    }
    for workload in filter(figures.__contains__, WORKLOADS):
        least = min(ratio["median"] for ratio in figures[workload]["ratios"].values())
        words, met = ("at least level with", least >= 1) if workload == "cheap" else ("ahead of", least > 1)
        targets[f"{workload}: {words} both"] = met
    return targets


def main():
    parts = ("trip", *WORKLOADS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="The rest keep their last record.")
    parser.add_argument("--seconds", default="2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(f"\n{rate(*options.one, float(options.seconds))}")
        return

    last = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    figures = {part: last[part] for part in parts if part in last}
    for part in options.only:
        if part == "trip":
            trips = [added_ms(float(options.seconds) / 2) for _ in range(options.rounds)]
            figures[part] = {path: spread([trip[path] for trip in trips], 3) for path in trips[0]}
        else:
            figures[part] = compare(part, options)
    finish(RECORD.stem, figures, targets_of(figures))


if __name__ == "__main__":
    main()
