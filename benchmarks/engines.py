"""Trains in two ways in turns, for each comparison of the engines: `python benchmarks/engines.py`."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import ENV, finish, last_json, spread
from regression import ROOT, export, in_tree

FIRST_RELEASE = "d20c0dc"
DEFAULTS_TARGET = 4
PAPER = "HalfCheetah-v5 --envs 16 --horizon 128 --set epochs=10 --set minibatch=64"
LARGE = f"{ENV} --horizon 256 --set hidden=256,256 --set minibatch=1024 --iterations 6"
TORCH = f"{ENV} --engine torch --iterations 40"
# Each takes one of the torch engine's own shortcuts away.
PLAIN_LAYERS = """
from rollmq.learner.algorithms import Agent
Agent.check_fusing = lambda agent: setattr(agent, "can_fuse", False)
"""
PLAIN_ADAM = """
import torch
from rollmq.learner.algorithms.common import adam
adam.Adam = lambda weights, lr, eps: torch.optim.Adam(weights, lr, eps=eps, fused=True)
"""


def run(flags, patch="", tree=ROOT):
    program, started = f"{patch}\nfrom rollmq._cli import main\nmain()", time.perf_counter()
    summary = in_tree(tree, lambda: last_json([sys.executable, "-c", program, "train", *flags.split(), "--json"]))
    return summary["steps_per_second"], summary["steps"] / (time.perf_counter() - started)


def race(baseline, contestant, rounds):
    pairs = []
    for number in range(rounds):
        order = (-1) ** number
        pairs.append([run(*arguments) for arguments in (baseline, contestant)[::order]][::order])
    return {
        "steps/s": [round(statistics.median(speed for speed, _ in side)) for side in zip(*pairs, strict=True)],
        "ratio": spread([new[0] / old[0] for old, new in pairs]),
        "ratio from the launch": spread([new[1] / old[1] for old, new in pairs]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as old_tree:
        export(FIRST_RELEASE, Path(old_tree))
        races = {
            f"defaults, against {FIRST_RELEASE}": ([ENV, "", old_tree], [ENV]),
            "paper, against torch": ([f"{PAPER} --iterations 6 --engine torch"], [f"{PAPER} --iterations 25"]),
            "a large network, against torch": ([f"{LARGE} --engine torch"], [LARGE]),
            "a large network, two threads against one": ([LARGE], [f"{LARGE} --threads 2"]),
            "torch, with fused layers against without": ([TORCH, PLAIN_LAYERS], [TORCH]),
            "torch, with our Adam against torch.optim's": ([TORCH, PLAIN_ADAM], [TORCH]),
        }
        results = {name: race(*sides, rounds) for name, sides in races.items()}
    met = next(iter(results.values()))["ratio"]["median"] >= DEFAULTS_TARGET
    finish("engines", results, {f"defaults: {DEFAULTS_TARGET} times {FIRST_RELEASE}": met})


if __name__ == "__main__":
    main()
