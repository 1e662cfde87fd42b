"""A worker's memory, the time of `rollmq --help`, and what ten times the slots, horizon or observation costs."""

import contextlib
import functools
import os
import subprocess
import time

import gymnasium
import numpy as np
import psutil
from common import ENV, HORIZON, SLOTS, WORKERS, children, command, finish, spread

import rollmq

ROUNDS, SECONDS = 5, 1.5
SIZES = {"slots": SLOTS, "horizon": HORIZON, "width": 100}


def widened(width):
    """CartPole, with its observation repeated up to this many numbers."""
    space = gymnasium.spaces.Box(-np.inf, np.inf, (width,), np.float32)
    return gymnasium.wrappers.TransformObservation(gymnasium.make(ENV), lambda obs: np.tile(obs, width // 4), space)


def workers():
    return {worker.pid for worker in children(os.getpid(), "rollmq.workers")}


def megabytes(pids):
    return max(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6


def start(stack, env, slots, horizon):
    """Returns a function that gives the seconds of a step, and the workers' ids."""
    others = workers()
    sampler = stack.enter_context(rollmq.Sampler(env, envs=slots, workers=WORKERS))
    sampler.publish(rollmq.Policy(sampler.observation_space, sampler.action_space))
    sampler.collect(slots * horizon)

    def turn():
        began, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < SECONDS:
            steps += len(sampler.collect(slots * horizon))
        return elapsed / steps

    return turn, workers() - others


def tenfold(name):
    with contextlib.ExitStack() as stack:
        (small, few), (large, many) = (
            start(stack, functools.partial(widened, size["width"]), size["slots"], size["horizon"])
            for size in (SIZES, SIZES | {name: 10 * SIZES[name]})
        )
        ratios = [large() / small() / (10 if name == "width" else 1) for _ in range(ROUNDS)]
        return {"time": spread(ratios), "memory": round(megabytes(many) / megabytes(few), 2)}


def seconds_for_help():
    started = time.perf_counter()
    subprocess.run(command("--help"), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def main():
    with contextlib.ExitStack() as stack:
        turn, pids = start(stack, ENV, SLOTS, HORIZON)
        turn()
        worker = round(megabytes(pids))
    quick, grown = spread([seconds_for_help() for _ in range(9)]), {name: tenfold(name) for name in SIZES}
    targets = {"a worker of at most 130 MB": worker <= 130, "--help under 0.5 s": quick["median"] < 0.5}
    for name, found in grown.items():
        targets[f"ten times the {name}"] = found["time"]["median"] <= 1.2 and found["memory"] <= 10
    finish("footprint", {"worker_megabytes": worker, "help_seconds": quick, "tenfold": grown}, targets)


if __name__ == "__main__":
    main()
