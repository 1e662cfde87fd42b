"""run-state.json: whether a run is running, or how it ended. A learner that is killed cannot say so itself."""

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from rollmq.learner.storage.file_io import read_bytes, replace_file
from rollmq.schemas.errors import Error, check_format
from rollmq.schemas.run_file_names import RUN_STATE

FORMAT = 1
SILENT_SECONDS = 60.0  # after which a learner on another machine is taken for dead

State = Literal["running", "finished", "stopped", "failed", "killed"]


class RunState(msgspec.Struct, frozen=True):
    state: State
    reason: str
    time: float  # of its end, or when its learner last showed that it lives
    host: str
    pid: int
    pid_namespace: str  # within which `pid` means that process
    steps: int = 0
    share_done: float | None = None
    present_steps_per_second: float | None = None
    seconds_left: float | None = None


def pid_namespace() -> str:
    """Containers may share a host's name, and machines may too, without seeing each other's processes."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def write_state(folder: Path, state: RunState) -> None:
    replace_file(folder / RUN_STATE, msgspec.json.encode({"format": FORMAT, **msgspec.structs.asdict(state)}) + b"\n")


def read_state(folder: Path) -> RunState | None:
    """None for a folder from before this file existed."""
    if not (state := _stored(folder / RUN_STATE)) or state.state != "running" or not (reason := _why_dead(state)):
        return state
    if (newer := _stored(folder / RUN_STATE)) != state:  # it has ended in good order just now
        return newer
    return msgspec.structs.replace(
        state, state="killed", reason=reason, present_steps_per_second=None, seconds_left=None
    )


def _stored(path: Path) -> RunState | None:
    if not path.exists():
        return None
    try:
        stored = msgspec.json.decode(read_bytes(path, 1 << 20), type=dict)
        check_format(path, stored["format"], FORMAT)
        return msgspec.convert(stored, RunState)
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"{path} is damaged: {error}. Remove it.") from None


def _why_dead(state: RunState) -> str:
    learner = f"The learner (host {state.host}, pid {state.pid})"
    if state.pid_namespace != pid_namespace():
        is_silent = time.time() - state.time > SILENT_SECONDS
        return f"{learner} has fallen silent. It was killed or paused, or its machine went down." * is_silent
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        process = psutil.Process(state.pid)
        if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < state.time + 5:  # pids are reused
            return ""
    return f"{learner} ended without a word, as it does after SIGKILL, a lack of memory or a segfault."
