"""Joins the rows of a recording into whole episodes, with one file and the running episodes in memory."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollmq.learner.storage import recording
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import MASK, PolicyLayouts, Rows, breaks, concatenate

log = logging.getLogger("rollmq")

Actor = tuple[int, str]  # a slot and an agent, which are in one episode at a time
_PLACE_COLUMNS = ("slot", "agent", "episode", "t", "terminated", "truncated")


@dataclass(frozen=True)
class Survey:
    """What a recording's small columns show."""

    files: Sequence[Path]
    layouts: PolicyLayouts
    rows: int
    has_masks: bool
    has_tasks: bool
    # The file and row at which each episode begins that is its actor's last, and has no end.
    unfinished: Collection[tuple[int, int]]


def survey(files: Sequence[Path]) -> Survey:
    """Without this first pass, an episode that never ends would be held in memory to the end of the recording."""
    layouts, rows, has_masks, has_tasks = None, 0, False, False
    running: dict[Actor, tuple[int, int]] = {}
    for number, file in enumerate(files):
        about, columns = recording.read_columns(file, (*_PLACE_COLUMNS, MASK))
        own = PolicyLayouts(about.spaces, "agent" in columns, about.info_keys)
        if own != (layouts := layouts or own):
            raise UsageError(f"{file} has other spaces or columns than {files[0]}. Give each recording its own folder.")
        rows += len(columns["t"])
        has_masks, has_tasks = has_masks or MASK in columns, has_tasks or bool(about.tasks)
        for actor, indices in _stretches(columns):
            if _ends(columns, indices[-1]):
                running.pop(actor, None)
            elif columns["t"][indices[0]] == 0:
                running[actor] = number, indices[0]
    assert layouts
    return Survey(files, layouts, rows, has_masks, has_tasks, set(running.values()))


def whole_episodes(found: Survey) -> Iterator[Batch]:
    """In the order of their last rows, which does not depend on where the files were cut."""
    running: dict[Actor, list[Rows]] = {}
    left_out = found.rows
    for number, file in enumerate(found.files):
        for episode in _ending_in(recording.read_rows(file)[0], number, running, found.unfinished):
            left_out -= len(episode)
            if "agent" in episode.columns:  # as wide as its own name needs, and not the file's longest
                episode.columns["agent"] = np.array(episode.columns["agent"].tolist(), np.str_)
            yield Batch(episode, found.layouts)
    if left_out:
        # Each env's last episode is nearly always cut off, so a few such rows are no cause for a warning.
        level = logging.WARNING if left_out > found.rows / 10 else logging.INFO
        log.log(level, "%s", f"Left out {left_out:,} of {found.rows:,} rows, whose episodes are not recorded whole")


def _ending_in(
    rows: Rows, file: int, running: dict[Actor, list[Rows]], unfinished: Collection[tuple[int, int]]
) -> Iterator[Rows]:
    """Continues the running episodes with one file's rows."""
    for actor, indices in _stretches(rows.columns):
        parts, part = running.pop(actor, []), rows.take(indices)  # a copy, so that the file's rows can be freed
        if part.columns["t"][0] == 0 and (file, indices[0]) not in unfinished:
            parts = [part]
        elif parts and _continues(parts[-1], part):
            parts.append(part)
        else:
            continue
        if not _ends(part.columns, -1):
            running[actor] = parts
        else:
            yield concatenate(parts).take(np.arange(sum(map(len, parts)))) if len(parts) > 1 else part


def _stretches(columns: dict[str, np.ndarray]) -> Iterator[tuple[Actor, np.ndarray]]:
    """The indices of each unbroken stretch of an episode, in the order of their last rows."""
    if not len(columns["t"]):
        return
    order = np.lexsort([columns[name] for name in ("agent", "slot") if name in columns])
    stops = np.flatnonzero(breaks({name: columns[name][order] for name in _PLACE_COLUMNS if name in columns})) + 1
    for place in np.argsort(order[stops - 1]):
        indices = order[stops[place - 1] if place else 0 : stops[place]]
        agent = str(columns["agent"][indices[0]]) if "agent" in columns else ""
        yield (int(columns["slot"][indices[0]]), agent), indices


def _ends(columns: dict[str, np.ndarray], row: int) -> bool:
    return bool(columns["terminated"][row] or columns["truncated"][row])


def _continues(earlier: Rows, later: Rows) -> bool:
    """A restart may use an episode's number again, so the observations must agree too."""
    before, after = earlier.columns, later.columns
    return (
        before["episode"][-1] == after["episode"][0]
        and before["t"][-1] + 1 == after["t"][0]
        and all(np.array_equal(last[-1], first[0]) for last, first in zip(earlier.next_obs, later.obs, strict=True))
    )
