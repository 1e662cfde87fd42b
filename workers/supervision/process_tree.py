"""Starting processes so that none is left behind. Each has a tag, by which it is ended with all its descendants."""

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from rollmq.brokers.system import TAG, start_process
from rollmq.brokers.system import describe_exit as describe_exit
from rollmq.brokers.system import kill_process_tree as kill_process_tree
from rollmq.brokers.system import process_tree as process_tree

_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def python_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def new_tag(name: str) -> str:
    """Tags nest, so that a tree includes the trees that its processes start."""
    return f"{os.environ.get(TAG, '')}{name}/"


def env_variables(runs_envs: bool) -> dict[str, str]:
    # One thread each: more workers than cores must not mean a pool of spinning threads in each.
    environment = dict.fromkeys(_THREAD_POOLS, "1") | dict(os.environ)
    if runs_envs:  # or an env that loops over a set of names would do so in another order in each process
        environment.setdefault("PYTHONHASHSEED", "0")
    return environment


def spawn(command: Sequence[str], tag: str, runs_envs: bool = False, **options: Any) -> subprocess.Popen:
    environment = env_variables(runs_envs) | {TAG: tag}
    # What envs print goes to stderr, because stdout's last line is the summary.
    options = {"stdin": subprocess.PIPE, "stdout": 2} | options
    return start_process(command, environment, **options)


def write_stdin(process: subprocess.Popen, data: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(OSError), process.stdin:  # a broken pipe, which Windows calls EINVAL
        process.stdin.write(data)


def allowed_cpus() -> int:
    """By affinity and cgroup quota, not by what the machine has."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    return count


def read_crash_report(file: IO[bytes]) -> str:
    """What a dead process wrote to this file, without faulthandler's list of modules. Closes the file."""
    with file:
        file.seek(0)
        return file.read(20_000).decode(errors="replace").partition("\nExtension modules:")[0].strip()
