"""On a machine with a CUDA GPU: the device tests, whether runs on Pong repeat their bits, and a race on Pong.

It needs rollmq[atari,sb3], PettingZoo, pytest, pytest-timeout and pytest-xdist, and takes under 10 minutes.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from common import command, finish, last_json, spread

from rollmq.workers.supervision.process_tree import allowed_cpus

HERE = Path(__file__).parent
PONG, SLOTS, CORES = f"{HERE}/contestants/work.py:pixels", 64, allowed_cpus()
TESTS = [
    "tests/platforms/test_cuda.py",
    "tests/unit/learner/test_devices.py",
    "tests/unit/learner/export/test_torch_serialisation.py",
    "tests/integration/training/test_worker_device.py",
]
FEW = max(CORES // 2, 1)
CONTESTANTS = {
    "rollmq": [f"lag1-workers{CORES}", f"lag1-workers{FEW}-acting"],
    "rollmq strict": [f"lag0-workers{CORES}"],
    "sb3": ["processes-threads1", f"processes-threads{FEW}"],
}


def device_tests():
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--numprocesses", str(max(CORES * 3 // 4, 1))]
    done = subprocess.run([*pytest, *TESTS], cwd=HERE.parent, capture_output=True, text=True)
    print(done.stdout, done.stderr, flush=True)
    counts = {word: int(count) for count, word in re.findall(r"(\d+) (\w+)", done.stdout.splitlines()[-1])}
    return {word: counts.get(word, 0) for word in ("passed", "failed", "skipped")} | {"status": done.returncode}


def hashes():
    """The runs share the GPU at one time, so that their kernels' timing differs."""
    pong = [PONG, "--envs", 16, "--iterations", 6, "--device", "cuda", "--json"]
    acting = ["--worker-device", "cuda"]
    runs = [[*flags, "--workers", workers] for flags in ([], acting) for workers in (2, 3)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(runs)) as pool:
        commands = [command("train", *pong, *flags, "--out", f"{folder}/{index}") for index, flags in enumerate(runs)]
        found = [summary["weights_sha256"][:16] for summary in pool.map(last_json, commands)]
    return {"learner on the GPU": found[:2], "workers too": found[2:]}


def turn(name, setup, seconds):
    script = HERE / "contestants" / f"with_{name.split()[0]}.py"
    words = ["pixels", "train", setup, f"--seconds={seconds}", f"--slots={SLOTS}", "--device=cuda"]
    done = subprocess.run([sys.executable, script, *words], capture_output=True, text=True, timeout=120)
    if done.returncode:
        sys.exit(f"{name} {setup} failed:\n{done.stderr}")
    return float(re.search(r"^result (\S+)", done.stdout, re.M)[1])


def race(rounds, seconds):
    """The first round tries all of a contestant's setups, and the others repeat its best."""
    setups, figures, first = dict(CONTESTANTS), {name: [] for name in CONTESTANTS}, {}
    for _ in range(rounds):
        for name in setups:
            tried = {setup: round(turn(name, setup, seconds)) for setup in setups[name]}
            print(name, tried, flush=True)
            first.setdefault(name, tried)
            setups[name] = [max(tried, key=tried.get)]
            figures[name].append(max(tried.values()))
    ratios = {
        f"{name} / sb3": spread([ours / theirs for ours, theirs in zip(own, figures["sb3"], strict=True)])
        for name, own in figures.items()
        if name != "sb3"
    }
    return {"first round": first, "steps/s": {name: spread(own, None) for name, own in figures.items()}} | ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of each turn, after its warm-up")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU here. Run this on a machine that has one, with a CUDA build of torch.")
    began = time.monotonic()
    tests, found = device_tests(), hashes()
    print(found, flush=True)
    pong = race(options.rounds, options.seconds)
    seconds = round(time.monotonic() - began)
    figures = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "seconds": seconds}
    targets = {
        "the device tests pass": not (tests["status"] or tests["skipped"]),
        "two runs with the learner on the GPU give one hash": len(set(found["learner on the GPU"])) == 1,
        "faster than Stable-Baselines3 on Pong": pong["rollmq / sb3"]["median"] > 1,
        "under 10 minutes": seconds < 600,
    }
    finish("gpu", figures | {"tests": tests, "hashes": found, "pong": pong}, targets)


if __name__ == "__main__":
    main()
