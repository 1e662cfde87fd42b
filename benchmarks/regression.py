"""Compares this tree with a git revision: `python benchmarks/regression.py REVISION`.

A change that should alter no result must give the revision's hashes, and be no slower. Hashes depend on the kind of
CPU, so both trees run here, in turns.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import CHEAP, command, finish, free_address, last_json, spread

from rollmq.brokers.control.redis_server import binary

ROOT = Path(__file__).resolve().parent.parent
LAYERS = ("schemas", "brokers", "workers", "learner", "deploy")
TOLERANCE = 0.97  # two runs of one tree differ by more than this on a shared machine
START_TOLERANCE = 1 / 1.1


def export(revision, folder):
    archive = subprocess.run(["git", "-C", ROOT, "archive", revision], stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    for layer in LAYERS:
        with contextlib.suppress(FileExistsError):
            (folder / "rollmq" / layer).symlink_to(f"../{layer}")
    if (folder / "setup.py").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", "built", "."], cwd=folder, check=True
        )
        for kernels in folder.glob("built/rollmq/native/*.so"):
            kernels.rename(folder / "native" / kernels.name)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "rollmq", *(folder / name for name in LAYERS)])


def summary(*arguments):
    started = time.perf_counter()
    return last_json(command(*arguments, "--json")) | {"seconds": time.perf_counter() - started}


def train_cartpole():
    return summary("train", "CartPole-v1")


def sample_cartpole():
    return summary("sample", "CartPole-v1", *CHEAP, "--steps", 600_000)


def start_cartpole():
    return summary("sample", "CartPole-v1", "--steps", 1)


def train_halfcheetah_on_a_fleet():
    host, port = free_address().split(":")
    where = "--redis", f"redis://{host}:{port}"
    parts = [
        [binary(), "--bind", host, "--port", port, "--save", ""],
        command("broker", *where),
        command("worker", "HalfCheetah-v5", "--procs", 2, *where),
    ]
    fleet = [subprocess.Popen(part, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for part in parts]
    try:
        return summary("train", "HalfCheetah-v5", "--workers", 0, "--steps", 81_920, *where)
    finally:
        for process in reversed(fleet):
            process.terminate()
            process.wait()


def in_tree(tree, function):
    """Runs `function` so that the commands it starts import rollmq from `tree`."""
    os.environ["PYTHONPATH"] = str(tree)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return function()


def race(workload, old_tree, rounds):
    pairs = []
    for number in range(rounds):
        trees = (old_tree, ROOT) if number % 2 else (ROOT, old_tree)
        results = {tree: in_tree(tree, workload) for tree in trees}
        pairs.append((results[old_tree], results[ROOT]))
    return {
        "weights_sha256": sorted({run["weights_sha256"] for pair in pairs for run in pair if "weights_sha256" in run}),
        "speed": spread([new["steps_per_second"] / old["steps_per_second"] for old, new in pairs]),
        "speed from the launch": spread([old["seconds"] / new["seconds"] for old, new in pairs]),
    }


def all_hashes():
    return last_json([sys.executable, ROOT / "benchmarks/hashes.py"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only-start", action="store_true", help="compare nothing but the time that a start takes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as old_tree:
        export(options.revision, Path(old_tree))
        start = race(start_cartpole, old_tree, 5 * options.rounds)["speed from the launch"]
        starts_in_time = {"start: at most 10% slower": start["median"] >= START_TOLERANCE}
        if options.only_start:
            finish("start", {"revision": options.revision, "speed of the start": start}, starts_in_time)
        old_hashes, new_hashes = in_tree(old_tree, all_hashes), in_tree(ROOT, all_hashes)
        workloads = train_cartpole, sample_cartpole, train_halfcheetah_on_a_fleet
        races = {workload.__name__: race(workload, old_tree, options.rounds) for workload in workloads}
    targets = {f"{name}: the same hashes": new_hashes[name] == old_hashes[name] for name in old_hashes}
    for name, result in races.items():
        targets[f"{name}: no slower"] = result["speed"]["median"] >= TOLERANCE
        if result["weights_sha256"]:
            targets[f"{name}: the same weights"] = len(result["weights_sha256"]) == 1
    finish(
        "regression",
        {"revision": options.revision, "hashes": old_hashes, "speed of the start": start, **races},
        targets | starts_in_time,
    )


if __name__ == "__main__":
    main()
