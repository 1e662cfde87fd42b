"""Chooses what to replay, and first makes the process like a worker's."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from rollmq._config.loading import gather
from rollmq._imports import import_late
from rollmq._replay.options import Options
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import FleetSettings
from rollmq.workers.supervision.process_tree import describe_exit, env_variables, python_command

STOP_SECONDS = 3.0
# Names a file that the subprocess removes when it ends by itself. Its status cannot tell that: an env may call exit(0).
_STACK_FILE = "ROLLMQ_REPLAY_STACK_FILE"


def replay(path: Path, slot: int | None, episode: int | None, asked: dict[str, Any], given: dict[str, Any]) -> int:
    """Returns the exit status."""
    path, settings = path.expanduser(), FleetSettings(**gather(FleetSettings, given))
    options = Options(env_args=settings.env_args, wrappers=settings.wrappers, **asked)
    if path.is_dir() and (slot is None or episode is None):
        raise UsageError(f"{path} is a folder. Give one of its crash files, or choose with --slot and --episode.")
    if not path.is_dir() and (slot is not None or episode is not None):
        raise UsageError(f"--slot and --episode choose from the folder of a recorded run, and {path} is no folder.")
    if options.env and options.env.endswith(".json") and Path(options.env).is_file():  # as a shell's pattern gives
        raise UsageError(f"Replay one crash file at a time. {options.env} is in the place of ENV.")
    if "PYTHONHASHSEED" not in os.environ:  # which cannot be set in a process that has started
        return _in_subprocess(options.pdb)
    with _stack_file() as file:
        options = replace(options, stack_file=file)
        if slot is None or episode is None:
            return import_late("rollmq._replay.crash").replay_crash(path, options)
        return import_late("rollmq._replay.episode").replay_episode(path, slot, episode, options)


@contextlib.contextmanager
def _stack_file() -> Iterator[IO[str] | None]:
    if not (path := os.environ.pop(_STACK_FILE, "")):
        yield None
        return
    try:
        with open(path, "w") as file:
            yield file
    finally:
        os.remove(path)


def _in_subprocess(debugging: bool) -> int:
    """It shares this terminal. A segfault, a hang or an exit there can then be put into words here."""
    command = python_command("rollmq", *sys.argv[1:])
    with tempfile.TemporaryDirectory(prefix="rollmq-replay-") as folder:
        stack_file = Path(folder, "stack")
        with subprocess.Popen(command, env=env_variables(runs_envs=True) | {_STACK_FILE: str(stack_file)}) as process:
            try:
                status = process.wait()
            except KeyboardInterrupt:
                if (status := _after_interrupt(process, debugging)) == 130:
                    return status
        if 0 <= status <= 255 and not stack_file.exists():
            return status
        stack = stack_file.read_text(errors="replace") if stack_file.exists() else ""
    what = "call passed the run's --step-timeout" if stack else f"process {describe_exit(status)}"
    print(f"{stack}The env's {what}.", file=sys.stderr)
    return 1


def _after_interrupt(process: subprocess.Popen, debugging: bool) -> int:
    """A terminal's Ctrl-C has reached it too, and is the debugger's to handle. A hang in compiled code ignores it."""
    try:
        return process.wait(None if debugging and sys.stdin.isatty() else STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return 130
