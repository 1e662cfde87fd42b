"""Chooses what to replay, and first makes the process like a worker's."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from rollmq._config.loading import gather
from rollmq._imports import import_late
from rollmq._replay.options import Options
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import FleetSettings
from rollmq.workers.supervision.process_tree import describe_exit, env_variables, python_command

STOP_SECONDS = 3.0


def replay(path: Path, slot: int | None, episode: int | None, asked: dict[str, Any], given: dict[str, Any]) -> int:
    """Returns the exit status."""
    path, settings = path.expanduser(), FleetSettings(**gather(FleetSettings, given))
    options = Options(env_args=settings.env_args, wrappers=settings.wrappers, **asked)
    if path.is_dir() and (slot is None or episode is None):
        raise UsageError(f"{path} is a folder. Give one of its crash files, or choose with --slot and --episode.")
    if not path.is_dir() and (slot is not None or episode is not None):
        raise UsageError(f"--slot and --episode choose from the folder of a recorded run, and {path} is no folder.")
    if "PYTHONHASHSEED" not in os.environ:  # which cannot be set in a process that has started
        return _in_subprocess(options.pdb)
    if slot is None or episode is None:
        return import_late("rollmq._replay.crash").replay_crash(path, options)
    return import_late("rollmq._replay.episode").replay_episode(path, slot, episode, options)


def _in_subprocess(debugging: bool) -> int:
    """It shares this terminal. A segfault there can then be put into words here."""
    command = python_command("rollmq", *sys.argv[1:])
    with subprocess.Popen(command, env=env_variables(runs_envs=True)) as process:
        try:
            status = process.wait()
        except KeyboardInterrupt:
            status = _after_interrupt(process, debugging)
    if not 0 <= status <= 255:
        print(f"The env's process {describe_exit(status)}.", file=sys.stderr)
        return 1
    return status


def _after_interrupt(process: subprocess.Popen, debugging: bool) -> int:
    """A terminal's Ctrl-C has reached it too, and is the debugger's to handle. A hang in compiled code ignores it."""
    try:
        return process.wait(None if debugging and sys.stdin.isatty() else STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return 130
