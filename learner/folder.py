"""A run's folder. Whenever the process dies, what is in it can be resumed."""

import contextlib
import fcntl
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from rollmq.learner import checkpoint
from rollmq.learner.checkpoint import Checkpoint, Damaged
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.runs import LOCK, METRICS, SETTINGS, SETTINGS_FORMAT, TASKS, policy_file

log = logging.getLogger("rollmq")

CURRENT, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"
PARTIAL = ".partial"


def read_checkpoint(folder: Path) -> tuple[Checkpoint | None, bool]:
    """The newest whole one, and whether a newer one is damaged."""
    problems = []
    for path in (folder / CURRENT, folder / PREVIOUS):
        try:
            found = checkpoint.decode(path.read_bytes())
        except FileNotFoundError:
            continue
        except (Damaged, OSError) as error:
            problems.append(f"{path} is damaged ({error})")
            continue
        if problems:
            log.warning("%s, so the one before it is used", problems[0])
        return found, bool(problems)
    if problems:
        raise Error(f"{' and '.join(problems)}. Restore a copy, or start a new run with another --out.")
    return None, False


class RunFolder:
    """Holding one keeps any other learner out of it."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self._new = path, not path.exists()
        self._keep_current = True
        with self._writing():
            if path.exists() and not path.is_dir():
                raise UsageError(f"{path} is a file. Give --out a folder.")
            path.mkdir(parents=True, exist_ok=True)
            self._lock: IO[str] = (path / LOCK).open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise Error(f"Another learner is running in {path}. Stop it, or choose another --out.") from None
        is_run = (path / SETTINGS).exists()
        taken = [name for name in (METRICS, CURRENT, PREVIOUS, TASKS, policy_file()) if (path / name).exists()]
        if (is_run and not resume) or (taken and not is_run):
            self.close()
            if is_run:
                raise UsageError(f"{path} already holds a run. Continue it with --resume, or choose another --out.")
            raise UsageError(
                f"{path} holds {taken[0]} but no {SETTINGS}, and would be overwritten. Choose another --out."
            )

    def announce(self, address: Mapping[str, str]) -> None:
        """Lets `rollmq status DIR` find the live run."""
        with self._writing():
            self._lock.truncate(0)
            self._lock.write(json.dumps(address))
            self._lock.flush()

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        self._replace(SETTINGS, (json.dumps({"format": SETTINGS_FORMAT, **settings}, indent=2) + "\n").encode())

    def load(self) -> Checkpoint | None:
        found, damaged = read_checkpoint(self.path)
        self._keep_current = not damaged
        return found

    def trim(self, name: str, lines: int | None = None) -> None:
        """Keeps that many lines at most, and none that a kill has torn."""
        with self._writing(), contextlib.suppress(FileNotFoundError), (self.path / name).open("rb+") as file:
            size = 0
            for count, line in enumerate(file):
                if count == lines or not line.endswith(b"\n"):
                    break
                size += len(line)
            file.truncate(size)

    def append(self, name: str, record: Mapping[str, Any]) -> None:
        with self._writing(), (self.path / name).open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def save(self, state: Checkpoint, graphs: Mapping[str, bytes]) -> None:
        for name in (METRICS, TASKS):  # a checkpoint must not be ahead of them after a power cut
            with self._writing(), contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                os.fsync(file.fileno())
        self._replace(CURRENT, checkpoint.encode(state), PREVIOUS if self._keep_current else None)
        self._keep_current = True
        for name, graph in graphs.items():
            self._replace(policy_file(name if len(graphs) > 1 else None), graph)

    def _replace(self, name: str, data: bytes, backup: str | None = None) -> None:
        target, partial = self.path / name, self.path / (name + PARTIAL)
        with self._writing():
            try:
                with partial.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if backup and target.exists():
                    target.replace(self.path / backup)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            then = " The last checkpoint is whole: continue with --resume." if (self.path / CURRENT).exists() else ""
            raise Error(
                f"Cannot write to {self.path}: {error.strerror}. Make room, or choose another --out.{then}"
            ) from None

    def close(self) -> None:
        with contextlib.suppress(OSError), self._lock:
            (self.path / LOCK).unlink()
            if self._new:
                self.path.rmdir()  # fails, as it should, unless the run never started
