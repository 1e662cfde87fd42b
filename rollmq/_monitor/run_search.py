"""Finds the runs in the folders that a user names: each is a run, a sweep, or any folder with runs in it."""

import collections
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rollmq.learner.storage.run_folder import CURRENT
from rollmq.schemas.run_file_names import LOCK, METRICS, SETTINGS

MAX_DEPTH, MAX_RUNS, MAX_FOLDERS = 4, 2000, 20_000


class Found(NamedTuple):
    runs: dict[Path, str]  # with the name to show for each
    notices: list[str]


def is_starting(folder: Path) -> bool:
    """A learner notes its address in the lock before it has its settings. A sweep leaves its own lock empty."""
    with contextlib.suppress(OSError):
        return (folder / LOCK).stat().st_size > 0
    return False


def is_run(folder: Path) -> bool:
    has_data = os.path.exists(folder / METRICS) or os.path.exists(folder / CURRENT)
    return (has_data and os.path.exists(folder / SETTINGS)) or is_starting(folder)


def find_runs(folders: Sequence[Path]) -> Found:
    runs: dict[str, Path] = {}  # by the real path, so that links add no run twice
    notices, budget = [], MAX_FOLDERS
    for given in folders:
        queue, has_run = collections.deque([(Path(os.path.abspath(given)), 0)]), False
        while queue and budget > 0 and len(runs) < MAX_RUNS:
            (folder, depth), budget = queue.popleft(), budget - 1
            if is_run(folder):
                runs.setdefault(os.path.realpath(folder), folder)
                has_run = True
            elif depth < MAX_DEPTH:
                queue.extend((inner, depth + 1) for inner in _folders_in(folder))
        if queue:
            notices.append(
                f"The search of {given} stopped at its limit of {MAX_RUNS:,} runs or {MAX_FOLDERS:,} folders. "
                "Name a smaller folder."
            )
        elif not has_run:
            notices.append(
                f"Waiting for a run in {given}{'' if os.path.exists(given) else ', which does not exist yet'}."
            )
    return Found(_named(list(runs.values())), notices)


def _folders_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    return []


def _named(runs: list[Path]) -> dict[Path, str]:
    """Each by the part of its path that they do not all share."""
    with contextlib.suppress(ValueError):  # there are none, or they are on several drives
        shared = os.path.commonpath([run.parent for run in runs])
        return {run: run.relative_to(shared).as_posix() for run in runs}
    return {run: str(run) for run in runs}
