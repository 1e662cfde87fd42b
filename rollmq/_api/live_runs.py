"""Keeps whoever reads a live run's folder from getting old weights unawares."""

import logging
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

from rollmq.schemas.run_file_names import LOCK

if TYPE_CHECKING:
    from rollmq.learner.training.loop import TrainingRun  # the slim install has no safetensors

log = logging.getLogger("rollmq")

runs_here: "weakref.WeakSet[TrainingRun]" = weakref.WeakSet()


def resting_run(folder: Path) -> "TrainingRun | None":
    """The run in this folder, if the caller is in the body of its `iterate` loop."""
    return next((run for run in list(runs_here) if run.waits_for_caller and _same(run.folder.path, folder)), None)


def save_if_resting(folder: Path) -> bool:
    """Whether the folder now has the newest weights of a run that the caller drives."""
    run = resting_run(folder)
    return run is not None and run.save_now()


def bring_up_to_date(folder: Path) -> None:
    if not save_if_resting(folder) and (folder / LOCK).exists():
        log.warning(
            "%s is still training, or was killed, so these are the weights of its last checkpoint and not of its last "
            "iteration. Inside `rollmq.iterate`, use `iteration.policy`",
            folder,
        )


def _same(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)
