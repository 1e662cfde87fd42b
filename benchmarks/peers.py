"""Every workload, beside every peer that can run it. Each peer gets a venv of its own, which is made if absent.

The first round tries all of a contestant's setups, and the others repeat its best. Contestants take turns within a
round, and each ratio is taken within one.

rl-tools needs g++ and OpenBLAS (Debian's libopenblas-dev). It compiles each setup on first use, outside the timed part.
"""

import argparse
import json
import math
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
COLUMNS = 4  # of the chart
ENVS = ["gymnasium[mujoco]", "ale-py", "opencv-python-headless"]
PACKAGES = {
    "sb3": ["torch", "stable-baselines3==2.9.2", *ENVS],
    "rltools": ["rltools[mkl]==2.2.1", "gymnasium[mujoco]"],
    "sbx": ["torch", "sbx-rl==0.28.0", "gymnasium[mujoco]"],
    "rllib": ["torch", "ray[rllib]==2.61.0", *ENVS],
    "torchrl": ["torch", "torchrl==0.15.0", *ENVS],
    "sample_factory": ["torch", "sample-factory==2.1.1", "numpy<2"],
    "pufferlib": ["torch", "numpy<2", "wheel", "psutil", "mujoco", "imageio", "ale-py", "opencv-python-headless"],
    "envpool": ["torch", "envpool==1.2.5"],
}
SAMPLERS = {
    "sb3": "inline",
    "rllib": "inline runners",
    "torchrl": "inline sync async",
    "pufferlib": "inline sync async",
}
SBX = "inline-cores1 inline-cores2 inline-cores1-tuned inline-cores2-tuned"
RLTOOLS = "openblas1 openblas2 mkl1 mkl2"
SAC = {
    "rollmq": "lag0-threads1 lag1-threads1 lag0-threads2 lag1-threads2",
    "sb3": "threads1 threads2",
    "sbx": "cores1 cores2 cores1-tuned cores2-tuned",
    "rltools": RLTOOLS,
}
POOLED = {"rollmq envpool": "envpool1 envpool4", "envpool": "1 2"}
RACES = {
    "cheap sample": {"limit": "-", "rollmq": "lag1 lag4", "rollmq strict": "lag0", **SAMPLERS, **POOLED},
    "cheap train": {
        "rollmq": "lag1",
        "rollmq strict": "lag0",
        "sb3": "inline",
        "sbx": SBX,
        "rllib": "inline runners",
        "torchrl": "inline sync async",
        "sample_factory": "inline 1 2",
    },
    "paper train": {
        "limit": "-",
        "rollmq": "lag1",
        "rollmq strict": "lag0",
        "sb3": "inline processes",
        "sbx": f"{SBX} processes-cores2",
        "rltools": RLTOOLS,
    },
    "sac64 train": SAC,
    "sac256 train": SAC,
    "native sample": {"limit": "-", "rollmq": "lag1 lag4", "sb3": "inline", "rllib": "inline runners", **POOLED},
    "physics sample": {"limit": "-", "rollmq": "lag1 lag4", **SAMPLERS, "sb3": "inline processes", **POOLED},
    "pixels sample": {"limit": "-", "rollmq": "lag1 lag4", **SAMPLERS, "sb3": "inline processes", **POOLED},
    "uneven train": {
        "limit": "-",
        "rollmq": "stream",
        "rollmq processes": "processes",
        "rollmq strict": "lag0",
        "sb3": "processes",
        "rllib": "runners",
        "sample_factory": "16",
    },
    "cheap solve": {
        "rollmq": "zoo0 light0 light1",
        "sb3": "zoo light",
        "sbx": "zoo-cores1 light-cores1 light-cores2 light-cores1-tuned",
        "rllib": "light",
    },
}
# Ours, what it is set against, and the least ratio. For `solve` the ratio is of the times, theirs over ours.
TARGETS = {
    "cheap sample": [
        ("rollmq", "limit", 0.8),
        ("rollmq", "best peer", 2.5),
        ("rollmq strict", "limit", 0.65),
        ("rollmq strict", "sb3", 2),
        ("rollmq envpool", "envpool", 1),
    ],
    "cheap train": [("rollmq", "best peer", 2), ("rollmq strict", "best peer", 1.6), ("rollmq", "sb3", 5)],
    "paper train": [("rollmq", "rltools", 1.5), ("rollmq", "limit", 0.7), ("rollmq strict", "rltools", 1)],
    "sac64 train": [("rollmq", "sbx", 1), ("rollmq", "rltools", 1)],
    "sac256 train": [("rollmq", "sbx", 1), ("rollmq", "rltools", 1)],
    "native sample": [("rollmq", "limit", 0.6), ("rollmq", "best peer", 1), ("rollmq envpool", "envpool", 1)],
    "physics sample": [("rollmq", "limit", 0.85), ("rollmq", "best peer", 2), ("rollmq envpool", "envpool", 1)],
    "pixels sample": [("rollmq", "limit", 0.85), ("rollmq", "best peer", 1), ("rollmq envpool", "envpool", 1)],
    "uneven train": [
        ("rollmq", "limit", 0.9),
        ("rollmq processes", "limit", 0.9),
        ("rollmq", "sb3", 3),
        ("rollmq strict", "sb3", 2),
    ],
    "cheap solve": [("rollmq", "best peer", 2), ("rollmq", "sb3", 4), ("rollmq", "sbx", 1)],
}


def build_pufferlib(venv):
    """Without its own envs, whose build downloads raylib, and without its trainer, which no race uses."""
    # Under NO_OCEAN, its setup.py reads a list that it has not defined. A built-in name stands in during the build.
    stand_in = next(venv.glob("lib/*/site-packages")) / "no_ocean.pth"
    stand_in.write_text("import builtins; builtins.c_extension_paths = []\n")
    command = [venv / "bin/pip", "install", "--quiet", "--no-build-isolation", "pufferlib==3.0.0"]
    subprocess.run(command, check=True, env=os.environ | {"NO_OCEAN": "1", "NO_TRAIN": "1"})
    stand_in.unlink()


def python_for(name, venvs):
    if name not in PACKAGES:
        return sys.executable
    if not (ready := venvs / name / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", ready.parent], check=True)
        wanted = ["-c", HERE.parent / "constraints.txt", *PACKAGES[name]]
        subprocess.run([ready.parent / "bin/pip", "install", "--quiet", *wanted], check=True)
        if name == "pufferlib":
            build_pufferlib(ready.parent)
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


def hold(race, options, known):
    """`known` has the setup of each contestant that need not try its others."""
    setups, rounds, failures = {name: words.split() for name, words in RACES[race].items()}, [], {}
    setups |= {name: [setup] for name, setup in known.items() if setup in setups.get(name, ())}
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


def draw(races):
    rows = math.ceil(len(races) / COLUMNS)
    figure = Figure(figsize=(3.3 * COLUMNS, 3 * rows), layout="constrained")
    for place, race in enumerate(races, 1):
        axes = figure.add_subplot(rows, COLUMNS, place, title=race)
        axes.set_xlabel("seconds; less is better" if race.endswith("solve") else "steps/s")
        for name, found in reversed(races[race]["figures"].items()):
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
    parser.add_argument("--only", nargs="+", choices=RACES, metavar="RACE", help="the record keeps the other races")
    parser.add_argument("--known-setups", action="store_true", help="try only the record's best setup, if it has one")
    options = parser.parse_args()
    stored = json.loads(RECORD.read_text()) if RECORD.exists() else {"targets": {}}
    record = stored if options.only else {"targets": {}}
    for race in options.only or RACES:
        known = stored[race]["setups"] if options.known_setups and race in stored else {}
        record[race], targets = hold(race, options, known)
        record["targets"] = {words: met for words, met in record["targets"].items() if race not in words} | targets
    races = {race: record[race] for race in RACES if race in record}
    draw(races)
    finish("peers", races, record["targets"])


if __name__ == "__main__":
    main()
