"""best/, snapshots/STEP/ and the folders of `iteration.save`: each is like a run's, with only one iteration in it."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollmq.learner.collection.snapshot import SamplerProgress, Snapshot
from rollmq.learner.storage import checkpoint
from rollmq.learner.storage.checkpoint import Checkpoint, TrainingState
from rollmq.learner.storage.file_io import replace_file
from rollmq.learner.storage.run_folder import fingerprint_text, settings_text
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.run_file_names import BEST, FINGERPRINT, METRICS, SETTINGS, SNAPSHOTS, TASKS, WEIGHTS, policy_file
from rollmq.schemas.settings import TrainSettings

log = logging.getLogger("rollmq")

SCORE = "eval/mean_return"
_SHAPE_THE_SCORE = ("eval_episodes", "eval_envs", "eval_tasks", "eval_opponent")

Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class KeptPolicy:
    """All that is known of a run after one of its iterations, apart from what only a resume needs."""

    settings: Mapping[str, Any]  # as they are stored
    checkpoint: Checkpoint
    graphs: Mapping[str, bytes | None]  # each policy's ONNX file, if it has one
    metrics: Metrics


def write(folder: Path, kept: KeptPolicy) -> None:
    state, progress = kept.checkpoint.state, kept.checkpoint.state.progress
    weights = Checkpoint(
        TrainingState(state.spaces, SamplerProgress(Snapshot({})), state.iteration, opponents=state.opponents),
        {key: value for key, value in kept.checkpoint.tensors.items() if key.split("/")[1] != "optimiser"},
    )
    files = {policy_file(name if len(kept.graphs) > 1 else None): graph for name, graph in kept.graphs.items()}
    files |= {
        WEIGHTS: checkpoint.encode(weights),
        TASKS: _line({"iteration": 1, "tasks": progress.tasks}) if progress.tasks else None,
        FINGERPRINT: fingerprint_text(progress),
        SETTINGS: settings_text(kept.settings),
        METRICS: _line(kept.metrics),  # last, so that a resume can tell whether the others were written
    }
    try:
        for name, data in files.items():
            replace_file(folder / name, data) if data else (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot write to {folder}: {error.strerror}. Make room, or choose another folder.") from None


def write_new(folder: Path, kept: KeptPolicy) -> None:
    if _is_taken(folder):
        raise UsageError(f"{folder} exists, and would be overwritten. Remove it, or choose another folder.")
    write(folder, kept)


class Keeper:
    """Says which of a run's iterations are kept, and where."""

    def __init__(self, run: Path, settings: TrainSettings, stored: Mapping[str, Any], is_new: bool) -> None:
        self._best, self._snapshots, self._keep_every = run / BEST, run / SNAPSHOTS, settings.keep_every
        self._best_score = -math.inf if settings.eval_every else math.inf
        for folder, used in ((self._best, settings.eval_every), (self._snapshots, settings.keep_every)):
            if used and is_new and _is_taken(folder):
                raise UsageError(f"{folder} exists, and would be overwritten. Move it, or choose another --out.")
        if settings.eval_every and (self._best / METRICS).exists():
            self._best_score = self._earlier_score(stored)

    def _earlier_score(self, stored: Mapping[str, Any]) -> float:
        try:
            earlier = json.loads((self._best / SETTINGS).read_bytes())
            score = float(json.loads((self._best / METRICS).read_bytes())[SCORE])
        except (OSError, ValueError, KeyError, TypeError):
            raise UsageError(
                f"{self._best} is not as an evaluation left it. Move it out of the run's folder."
            ) from None
        if changed := changed_evaluation(earlier, stored):
            raise UsageError(
                f"{self._best} was scored with another {changed}, so new scores cannot be compared with its own. "
                "Leave that flag out, or move the folder elsewhere."
            )
        return score

    def due(self, metrics: Metrics, steps_before: int) -> list[Path]:
        """The folders that are yet to be given the iteration of these metrics."""
        folders, snapshot = [], self._snapshots / str(metrics["steps"])
        if crosses(self._keep_every, steps_before, metrics["steps"]) and not (snapshot / METRICS).exists():
            folders.append(snapshot)
        if (score := metrics.get(SCORE)) is not None and score > self._best_score:
            folders.append(self._best)
        return folders

    def keep(self, folder: Path, kept: KeptPolicy) -> None:
        write(folder, kept)
        if folder == self._best:
            self._best_score = kept.metrics[SCORE]
            warn_of_exports(folder)


def warn_of_exports(folder: Path) -> None:
    """For a folder whose policy changes. An export is the user's file, so it is neither replaced nor removed."""
    for path in sorted(folder.glob("export*.onnx")):
        log.warning("%s keeps its earlier weights. For the new ones, run `rollmq export` again", path)


def crosses(every: int | None, steps_before: int, steps: int) -> bool:
    """Whether an iteration has reached a multiple of `every`."""
    return every is not None and steps // every > steps_before // every


def changed_evaluation(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The flags that make two evaluations' scores mean different things."""
    changed = [name for name in _SHAPE_THE_SCORE if earlier.get(name) != now.get(name)]
    return " and ".join(f"--{name.replace('_', '-')}" for name in changed)


def _is_taken(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def _line(record: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode(record) + b"\n"
