"""Every workload, beside every peer that can run it. Each peer gets a venv of its own, which is made if absent.

The first round tries all of a contestant's setups, and the others repeat its best. Contestants take turns within a
round, and each ratio is taken within one.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from common import finish, spread
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rollmq.workers.supervision.process_tree import TAG, kill_process_tree

HERE = Path(__file__).parent
RECORD = HERE / "results/peers.json"
ENVS = ["gymnasium[mujoco]", "ale-py", "opencv-python-headless"]
PACKAGES = {
    "sb3": ["stable-baselines3==2.9.2", *ENVS],
    "rllib": ["ray[rllib]==2.61.0", *ENVS],
    "torchrl": ["torchrl==0.15.0", *ENVS],
    "sample_factory": ["sample-factory==2.1.1", "numpy<2"],
    "pufferlib": ["pufferlib==1.0.1", "psutil", "mujoco", "imageio", "ale-py"],
    "envpool": ["envpool==1.2.5"],
}
SAMPLERS = {"sb3": "inline", "rllib": "inline runners", "torchrl": "inline sync async", "pufferlib": "whole halves"}
POOLED = {"rollmq envpool": "envpool1 envpool4", "envpool": "1 2"}
RACES = {
    "cheap sample": {"limit": "-", "rollmq": "lag1 lag4", "rollmq strict": "lag0", **SAMPLERS, **POOLED},
    "cheap train": {
        "rollmq": "lag1",
        "rollmq strict": "lag0",
        "sb3": "inline",
        "rllib": "inline runners",
        "torchrl": "inline sync async",
        "sample_factory": "inline 1 2",
    },
    "native sample": {"limit": "-", "rollmq": "lag1 lag4", "sb3": "inline", "rllib": "inline runners", **POOLED},
    "physics sample": {"limit": "-", "rollmq": "lag1 lag4", **SAMPLERS, "sb3": "inline processes", **POOLED},
    "pixels sample": {"limit": "-", "rollmq": "lag1 lag4", **SAMPLERS, "sb3": "inline processes", **POOLED},
    "uneven train": {
        "limit": "-",
        "rollmq": "stream",
        "rollmq strict": "lag0",
        "sb3": "processes",
        "rllib": "runners",
        "sample_factory": "16",
    },
    "cheap solve": {"rollmq": "zoo0 light0 light1", "sb3": "zoo light", "rllib": "light"},
}
# Ours, what it is set against, and the least ratio. For `solve` the ratio is of the times, theirs over ours.
TARGETS = {
    "cheap sample": [
        ("rollmq", "limit", 0.8),
        ("rollmq", "best peer", 2.5),
        ("rollmq strict", "limit", 0.6),
        ("rollmq strict", "sb3", 2),
        ("rollmq envpool", "envpool", 1),
    ],
    "cheap train": [("rollmq", "best peer", 2), ("rollmq strict", "best peer", 1.6)],
    "native sample": [("rollmq", "limit", 0.6), ("rollmq", "best peer", 1), ("rollmq envpool", "envpool", 1)],
    "physics sample": [("rollmq", "limit", 0.85), ("rollmq", "best peer", 2), ("rollmq envpool", "envpool", 1)],
    "pixels sample": [("rollmq", "limit", 0.85), ("rollmq", "best peer", 1), ("rollmq envpool", "envpool", 1)],
    "uneven train": [("rollmq", "limit", 0.9), ("rollmq", "sb3", 3), ("rollmq strict", "sb3", 2)],
    "cheap solve": [("rollmq", "best peer", 2)],
}


def python_for(name, venvs):
    if name not in PACKAGES:
        return sys.executable
    if not (ready := venvs / name / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", ready.parent], check=True)
        wanted = ["torch", "-c", HERE.parent / "constraints.txt", *PACKAGES[name]]
        subprocess.run([ready.parent / "bin/pip", "install", "--quiet", *wanted], check=True)
        ready.touch()
    return ready.parent / "bin/python"


def turn(race, name, setup, seed, options):
    """Steps per second, or for `solve` solutions per second. Where there is no figure, the reason."""
    script = HERE / "contestants" / f"{name if name == 'limit' else 'with_' + name.split()[0]}.py"
    seconds = options.seconds * (2 if race == "uneven train" else 1)
    command = [python_for(name, options.venvs), script, *race.split(), setup, f"--seconds={seconds}", f"--seed={seed}"]
    tag, began = f"peers-{os.getpid()}/", time.time()
    environment = os.environ | {TAG: tag, "RAY_USAGE_STATS_ENABLED": "0"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    except subprocess.TimeoutExpired:
        return "it took over 120 s"
    finally:
        kill_process_tree(tag)
    if not (found := re.search(r"^result (\S+)", done.stdout, re.M)):
        return done.stderr.strip().splitlines()[-1][:200] if done.returncode else "it did not reach the goal"
    return 1 / (float(found[1]) - began) if race.endswith("solve") else float(found[1])


def hold(race, options):
    setups, rounds, failures = {name: words.split() for name, words in RACES[race].items()}, [], {}
    for seed in range(options.rounds):
        rounds.append({})
        for name in setups:
            tried = {setup: turn(race, name, setup, seed, options) for setup in setups[name]}
            print(race, name, tried, flush=True)
            failures |= {f"{name}, {setup}, round {seed}": why for setup, why in tried.items() if isinstance(why, str)}
            if ran := {setup: figure for setup, figure in tried.items() if not isinstance(figure, str)}:
                setups[name] = [max(ran, key=ran.get)]
                rounds[-1][name] = max(ran.values())
    figures = {name: found for name in setups if (found := [one[name] for one in rounds if name in one])}
    shown = {
        name: spread([1 / x for x in xs], 1) if race.endswith("solve") else spread(xs, None)
        for name, xs in figures.items()
    }
    for one in rounds:
        one["best peer"] = max((one[name] for name in one.keys() & PACKAGES.keys() - {"envpool"}), default=None)
    ratios, targets = {}, {}
    for ours, other, least in TARGETS[race]:
        values = [one[ours] / one[other] for one in rounds if one.get(ours) and one.get(other)]
        ratios[f"{ours} / {other}"] = ratio = spread(values) if values else None
        if other == "best peer" and all(least * (one[other] or 0) > one.get("limit", float("inf")) for one in rounds):
            least = 1  # that multiple would pass the limit
        targets[f"{race}: {ours} at least {least} x {other}"] = bool(ratio) and ratio["median"] >= least
    best = {name: setups[name][0] for name in figures}
    return {"figures": shown, "setups": best, "ratios": ratios, "failures": failures}, targets


def draw(record):
    figure = Figure(figsize=(12, 6), layout="constrained")
    for place, race in enumerate(RACES, 1):
        axes = figure.add_subplot(2, 4, place, title=race)
        axes.set_xlabel("seconds; less is better" if race.endswith("solve") else "steps/s")
        for name, found in reversed(record[race]["figures"].items()):
            colour = "C0" if name.startswith("rollmq") else "lightgrey" if name == "limit" else "C1"
            spans = [[found["median"] - found["min"]], [found["max"] - found["median"]]]
            axes.barh(name, found["median"], xerr=spans, color=colour)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.savefig(HERE.parent / "docs/images/peers.png", dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venvs", type=Path, default=HERE.parent / "build/peers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each turn, after its warm-up")
    parser.add_argument("--only", choices=RACES, help="one race; the record keeps the others")
    options = parser.parse_args()
    record = json.loads(RECORD.read_text()) if options.only else {"targets": {}}
    for race in [options.only] if options.only else RACES:
        record[race], targets = hold(race, options)
        record["targets"] = {words: met for words, met in record["targets"].items() if race not in words} | targets
    draw(record)
    finish("peers", {race: record[race] for race in RACES}, record["targets"])


if __name__ == "__main__":
    main()
