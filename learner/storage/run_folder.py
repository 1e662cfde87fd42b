"""A run's folder. Whenever the process dies, what is in it can be resumed."""

import collections
import contextlib
import errno
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import msgspec

from rollmq.brokers.system import remove_lock_file, try_lock
from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.collection.snapshot import SamplerProgress
from rollmq.learner.storage import checkpoint, recording, replay_buffer_files
from rollmq.learner.storage.checkpoint import Checkpoint, Damaged
from rollmq.learner.storage.file_io import replace_file
from rollmq.learner.storage.tasks_file import TaskRecord, Tasks, read_task_changes
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.run_file_names import (
    BUFFERS,
    EVENTS,
    FINGERPRINT,
    LOCK,
    METRICS,
    RECORDING,
    RUN_STATE,
    SETTINGS,
    SETTINGS_FORMAT,
    TASKS,
    WEIGHTS,
    policy_file,
)
from rollmq.schemas.wire.orders import Task

log = logging.getLogger("rollmq")

CURRENT, PREVIOUS = "checkpoint.safetensors", "checkpoint.previous.safetensors"


def read_checkpoint(folder: Path, names: tuple[str, ...] = (CURRENT, PREVIOUS)) -> tuple[Checkpoint | None, bool]:
    """The newest whole one, and whether a newer one is damaged."""
    problems = []
    for path in (folder / name for name in names):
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


def read_weights(folder: Path, needed_by: str) -> Checkpoint:
    """Of a run, or of a policy that it has kept."""
    found, _ = read_checkpoint(folder, (CURRENT, PREVIOUS, WEIGHTS))
    if not found:
        raise UsageError(f"{needed_by} needs the run's checkpoint, and {folder} has none.")
    return found


def settings_text(settings: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": SETTINGS_FORMAT, **settings}, indent=2).encode() + b"\n"


def fingerprint_text(progress: SamplerProgress) -> bytes | None:
    """For people to read. A resume takes it from the checkpoint."""
    if not progress.fingerprint:
        return None
    record = msgspec.to_builtins(progress.fingerprint) | {"inexact_reasons": progress.inexact_reasons}
    return json.dumps(record, indent=2).encode() + b"\n"


def _unstarted_checkpoint(folder: Path) -> Checkpoint | None:
    """That of a run which ended within its first iteration, and which a new one may therefore replace."""
    if (folder / SETTINGS).exists() and not (folder / METRICS).exists():
        with contextlib.suppress(Error):
            found, damaged = read_checkpoint(folder)
            if found and not damaged and not found.state.iteration:
                return found
    return None


class RunFolder:
    """Holding one keeps any other learner out of it."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self._new = path, not path.exists()
        self._keep_current = True
        self._recorder = recording.Recorder(path / RECORDING)
        self._task_record = TaskRecord()
        self._saved_entries: dict[str, int] = {}  # of each buffer, at the last checkpoint
        with self._writing():
            if path.exists() and not path.is_dir():
                raise UsageError(f"{path} is a file. Give --out a folder.")
            path.mkdir(parents=True, exist_ok=True)
            self._lock: IO[str] = (path / LOCK).open("a")
        if not try_lock(self._lock):
            self._lock.close()
            raise Error(f"Another learner is running in {path}. Stop it, or choose another --out.")
        if (path / WEIGHTS).exists() and (path / SETTINGS).exists() and not (path / CURRENT).exists():
            self.close()
            raise UsageError(
                f"{path} holds a kept policy, which has no optimiser or envs to resume. Start a new run from it with "
                "--init-from, and give that another --out."
            )
        if not resume and (unstarted := _unstarted_checkpoint(path)):
            with self._writing():
                for file in (
                    *map(policy_file, (None, *unstarted.state.spaces.policies)),
                    TASKS,
                    EVENTS,
                    RUN_STATE,
                    PREVIOUS,
                    CURRENT,
                    SETTINGS,
                ):
                    (path / file).unlink(missing_ok=True)
        is_run = (path / SETTINGS).exists()
        taken = [
            name
            for name in (METRICS, CURRENT, PREVIOUS, TASKS, RECORDING, BUFFERS, policy_file(), EVENTS, RUN_STATE)
            if (path / name).exists()
        ]
        if (is_run and not resume) or (taken and not is_run):
            self.close()
            if is_run:
                raise UsageError(
                    f"{path} already holds a run. Continue it with --resume, remove it, or choose another --out."
                )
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
        with self._writing():
            replace_file(self.path / SETTINGS, settings_text(settings))

    def load(self, gather: Callable[[Any], list[Any]]) -> Checkpoint | None:
        """The newest that all ranks have. A kill may have come between their saves, so one may go back by one."""
        found, damaged = read_checkpoint(self.path)
        self._keep_current = not damaged
        if (common := min(gather(found.state.iteration if found else 0))) != (found.state.iteration if found else 0):
            found, self._keep_current = read_checkpoint(self.path, (PREVIOUS,))[0], False
            if not found or found.state.iteration != common:
                raise Error(f"{self.path} has no checkpoint of iteration {common}, where another rank's folder ends.")
        return found

    def resume_from(self, iterations: int, buffers: Mapping[str, ReplayBuffer]) -> None:
        """Removes all that was written after the checkpoint of this iteration, and fills its replay buffers."""
        with self._writing():
            for name, buffer in buffers.items():
                replay_buffer_files.load(self.path / BUFFERS / name, buffer)
            recording.trim(self.path / RECORDING, iterations)
        self._saved_entries = {name: buffer.entries for name, buffer in buffers.items()}
        self.trim(METRICS, iterations)
        self.trim(TASKS)

    def record(self, iteration: int, batches: Mapping[str, Batch], tasks: tuple[Task, ...]) -> None:
        with self._writing():
            self._recorder.add(iteration, batches, tasks)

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

    def task_changes(self, iterations: int) -> list[dict[str, Any]]:
        """Those that a run needs to go on after so many iterations."""
        path = self.path / TASKS
        return read_task_changes(path, iterations, self._task_record) if path.exists() else []

    def append_tasks(self, iteration: int, tasks: Tasks | None, by_hand: bool = False) -> None:
        """None takes back the change of that iteration."""
        line = {"iteration": iteration, "tasks": tasks and self._task_record.shortened(tasks)}
        self.append(TASKS, line | {"by_hand": True} if by_hand else line)

    def last_metrics(self, count: int) -> list[dict[str, Any]]:
        """Of the lines that can be read, as a user may have edited the file."""
        lines = []
        with contextlib.suppress(FileNotFoundError), (self.path / METRICS).open("rb") as file:
            for line in collections.deque(file, count):
                with contextlib.suppress(msgspec.DecodeError):
                    lines.append(msgspec.json.decode(line, type=dict))
        return lines

    def amend_metrics(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
        """Replaces the last line, in one write, so that no kill leaves a checkpoint without its line."""
        before, after = (msgspec.json.encode(record) + b"\n" for record in (old, new))
        with self._writing(), (self.path / METRICS).open("rb+", buffering=0) as file:
            start = file.seek(-len(before), os.SEEK_END)
            if (written := file.write(after)) < len(after):
                file.seek(start)
                file.write(before)
            file.truncate(start + len(after if written == len(after) else before))
            if written < len(after):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def save(
        self, state: Checkpoint, policies: Mapping[str, bytes | None], buffers: Mapping[str, ReplayBuffer]
    ) -> None:
        with self._writing():
            # A checkpoint must not be ahead of any of these after a power cut.
            for name in (METRICS, TASKS):
                with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb+") as file:
                    os.fsync(file.fileno())  # which Windows refuses for a file that is only read
            self._recorder.flush(state.state.iteration)
            for name, buffer in buffers.items():
                replay_buffer_files.save(self.path / BUFFERS / name, buffer)
            replace_file(
                self.path / CURRENT, checkpoint.encode(state), self.path / PREVIOUS if self._keep_current else None
            )
            self._keep_current = True
            if fingerprint := fingerprint_text(state.state.progress):
                replace_file(self.path / FINGERPRINT, fingerprint)
            for name, graph in policies.items():
                path = self.path / policy_file(name if len(policies) > 1 else None)
                replace_file(path, graph) if graph else path.unlink(missing_ok=True)
            for name, buffer in buffers.items():  # the previous checkpoint keeps its buffer too
                replay_buffer_files.prune(self.path / BUFFERS / name, self._saved_entries[name] - buffer.capacity)
                self._saved_entries[name] = buffer.entries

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
        with contextlib.suppress(OSError):
            remove_lock_file(self._lock)
            if self._new:
                self.path.rmdir()  # fails, as it should, unless the run never started
