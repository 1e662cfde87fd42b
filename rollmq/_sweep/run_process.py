"""Each run of a sweep is a `rollmq train` process, and none outlives the sweep."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from rollmq._sweep.config_file import to_toml
from rollmq.brokers.system import private_folder
from rollmq.schemas.errors import Error
from rollmq.workers.supervision.process_tree import (
    TAG,
    describe_exit,
    kill_process_tree,
    new_tag,
    python_command,
    spawn,
    write_stdin,
)

STOP_SECONDS = 60.0  # in which a run may save its checkpoint and close its envs


class RunProcess:
    def __init__(self, env: str | None, settings: Mapping[str, Any], log: Path, tag: str, lock: IO[str]) -> None:
        self._tag, self._stop_by = tag, float("inf")
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `result`)
        log.parent.mkdir(exist_ok=True)
        with log.open("ab") as errors:
            self._log, self._read_to, self._lines = log, errors.tell(), list[str]()
            # The settings come on stdin, where a password shows in no process list. The environment is the sweep's
            # own, as that of the same command in the user's shell would be.
            self._process = subprocess.Popen(
                python_command("rollmq", "train", "--json", "--config", "/dev/stdin", *(["--", env] if env else [])),
                env=os.environ | {TAG: tag},
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=errors,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        write_stdin(self._process, to_toml(settings).encode())

    def has_ended(self) -> bool:
        if time.monotonic() > self._stop_by:
            self._process.kill()
        return self._process.poll() is not None

    def stop(self) -> None:
        """Asks it to save a checkpoint and end."""
        self._stop_by = min(self._stop_by, time.monotonic() + STOP_SECONDS)
        self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)

    def new_lines(self) -> list[str]:
        """Those of its log, since the last call."""
        with self._log.open("rb") as file:
            file.seek(self._read_to)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read_to += len(whole + newline)
        lines = whole.decode(errors="replace").splitlines()
        self._lines = (self._lines + lines)[-1000:]
        return lines

    def result(self) -> dict[str, Any]:
        """The run's summary, once it has ended. It raises the reason for which there is none."""
        kill_process_tree(self._tag, [self._process.pid])
        with self._output, self._log.open("ab") as log:
            self._output.seek(0)
            printed = self._output.read()
            self.new_lines()
            log.write(printed)
        summaries = [line for line in printed.splitlines() if b'"weights_sha256":' in line]
        if summaries and not self._process.returncode:
            return json.loads(summaries[-1][summaries[-1].index(b'{"') :])
        raise Error(_cause(self._process.returncode, self._lines))


def _cause(status: int, lines: list[str]) -> str:
    if status in (1, 2):
        if errors := [line for line in lines if line.startswith("Error: ")]:
            return errors[-1].removeprefix("Error: ")
        if "Traceback (most recent call last):" in lines:
            last = len(lines) - lines[::-1].index("Traceback (most recent call last):")
            return next((line for line in lines[last:] if not line.startswith(" ")), lines[-1])
    return "Its process was interrupted." if status == 130 else f"Its process {describe_exit(status)}."


class Launcher:
    """A reaper ends the runs if the sweep is killed."""

    def __init__(self, env: str | None, lock: IO[str]) -> None:
        self._env, self._lock, self._tag = env, lock, new_tag(secrets.token_hex(8))
        self._processes: list[RunProcess] = []
        folder = private_folder()
        self.private_folder = Path(folder)
        self._reaper = spawn(
            python_command("rollmq.workers.supervision.reaper", str(os.getpid()), self._tag, folder), ""
        )

    def start(self, settings: Mapping[str, Any], log: Path) -> RunProcess:
        process = RunProcess(self._env, settings, log, f"{self._tag}{secrets.token_hex(4)}/", self._lock)
        self._processes = [*(other for other in self._processes if not other.has_ended()), process]
        return process

    def stop_runs(self) -> None:
        for process in self._processes:
            process.stop()
        while not all([process.has_ended() for process in self._processes]):
            time.sleep(0.02)

    def close(self) -> None:
        kill_process_tree(self._tag)
        shutil.rmtree(self.private_folder, ignore_errors=True)
        self._reaper.kill()
        write_stdin(self._reaper, b"")
        self._reaper.wait()
