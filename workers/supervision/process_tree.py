"""Starting and ending processes so that none is left behind.

Each child leads its own session and carries a tag in its environment, which its descendants inherit. The session
catches those that clear their environment; the tag catches those that leave the session.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import psutil

TAG = "ROLLMQ_FAMILY"
NICENESS = 5
_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def python_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def new_tag(name: str) -> str:
    """Tags nest, so that a tree includes the trees that its processes start."""
    return f"{os.environ.get(TAG, '')}{name}/"


def spawn(command: Sequence[str], tag: str, runs_envs: bool = False, **options: Any) -> subprocess.Popen:
    # One thread each: more workers than cores must not mean a pool of spinning threads in each.
    environment = dict.fromkeys(_THREAD_POOLS, "1") | dict(os.environ) | {TAG: tag}
    if runs_envs:  # or an env that loops over a set of names would do so in another order in each process
        environment.setdefault("PYTHONHASHSEED", "0")
    # What envs print goes to stderr, because stdout's last line is the summary.
    options = {"stdin": subprocess.PIPE, "stdout": 2} | options
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def lower_priority() -> None:
    """Lowers this process's priority. Linux may share the CPU out among sessions first, so its session's too."""
    os.nice(NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(NICENESS))


def write_stdin(process: subprocess.Popen, data: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(data)


def process_tree(tag: str) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(TAG, "").startswith(tag):
                found.append(process)
    return found


def kill_process_tree(tag: str, leaders: Sequence[int] = ()) -> None:
    for pid in {*leaders, *(process.pid for process in process_tree(tag))}:
        for kill in (os.killpg, os.kill)[: 1 if pid in leaders else 2]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"died of {signal.Signals(-status).name}"
    return f"died of signal {-status}"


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
