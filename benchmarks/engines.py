"""Trains with the native engine and with the torch engine in turns: `python benchmarks/engines.py`."""

import argparse
import contextlib
import statistics
import tempfile

from common import CHEAP, ENV, PPO, command, finish, last_json, spread

PAPER = ["HalfCheetah-v5", "--envs", 16, "--horizon", 128, "--set", "epochs=10", "--set", "minibatch=64"]
# Each has the iterations that take about as long on the torch engine and on the native one.
WORKLOADS = {
    "defaults": ([ENV], 50, 100),
    "cheap": ([ENV, *CHEAP, *PPO], 30, 50),
    "paper, strict": (PAPER, 6, 25),
    "paper, lag 1": ([*PAPER, "--lag", 1], 6, 30),
}
DEFAULTS_TARGET = 4


def speed(arguments, engine, iterations):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        words = command("train", *arguments, "--engine", engine, "--iterations", iterations, "--json")
        return last_json(words)["steps_per_second"]


def race(arguments, torch_iterations, native_iterations, rounds):
    speeds = {"torch": [], "native": []}
    for number in range(rounds):
        for engine, iterations in [("torch", torch_iterations), ("native", native_iterations)][:: (-1) ** number]:
            speeds[engine].append(speed(arguments, engine, iterations))
    ratios = [native / torch for torch, native in zip(*speeds.values(), strict=True)]
    return {engine: round(statistics.median(found)) for engine, found in speeds.items()} | {"ratio": spread(ratios)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    results = {name: race(*workload, rounds) for name, workload in WORKLOADS.items()}
    met = results["defaults"]["ratio"]["median"] >= DEFAULTS_TARGET
    finish("engines", results, {f"defaults: {DEFAULTS_TARGET} times the torch engine": met})


if __name__ == "__main__":
    main()
