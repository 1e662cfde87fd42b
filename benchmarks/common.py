"""What the benchmarks share: the workload "cheap", starting commands, and recording results."""

import contextlib
import json
import os
import platform
import random
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

ENV, SLOTS, HORIZON, WORKERS = "CartPole-v1", 64, 64, 2
EPOCHS, MINIBATCH = 4, 1024
CHEAP = ["--envs", SLOTS, "--horizon", HORIZON, "--workers", WORKERS]
PPO = ["--set", f"epochs={EPOCHS}", "--set", f"minibatch={MINIBATCH}"]
_CPU_AT_START = psutil.cpu_times()


def command(*arguments):
    return [sys.executable, "-m", "rollmq", *map(str, arguments)]


def last_json(arguments):
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def children(pid, word):
    """The live children of a process whose command ends in `word`, or whose program does."""
    found = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if (words := child.cmdline()) and (words[-1] == word or words[0].endswith(word)):
                found.append(child)
    return found


def free_address():
    """The next port is free too, for a broker. Both lie below those that the kernel gives to outgoing connections."""
    while True:
        port = random.randrange(10_000, 30_000, 2)
        with contextlib.suppress(OSError):
            for one in (port, port + 1):
                socket.create_server(("127.0.0.1", one)).close()
            return f"127.0.0.1:{port}"


def iterations(folder):
    path = Path(folder) / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"Waited {seconds} s for {what}")
        time.sleep(0.01)
    return value


def spread(values, digits=2):
    picks = {"median": statistics.median, "min": min, "max": max}
    return {name: round(pick(values), digits) for name, pick in picks.items()}


def stolen_share():
    """Of the CPU's time so far, what a hypervisor gave to others. It slows most whatever has to wait for a peer."""
    now = psutil.cpu_times()
    return round((now.steal - _CPU_AT_START.steal) / (sum(now) - sum(_CPU_AT_START)), 3)


def finish(name, figures, targets):
    """Prints and records the figures. `targets` maps each target's wording to whether it was met."""
    record = {"machine": f"{os.cpu_count()} {platform.machine()} cores", "stolen": stolen_share()}
    record |= {**figures, "targets": targets}
    path = Path(__file__).parent / "results" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text := json.dumps(record, indent=1) + "\n")
    print(text)
    sys.exit(not all(targets.values()))
