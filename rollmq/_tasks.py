"""Where a run's tasks come from, iteration by iteration."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rollmq._settings import read_bytes
from rollmq.schemas.errors import UsageError
from rollmq.schemas.jsonable import MAX_BYTES, as_tasks
from rollmq.schemas.messages import Task
from rollmq.workers.factories import find_callable

Tasks = tuple[Task, ...]
MAX_RECORD_BYTES = 1 << 30


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} is repeated in one object")
    return result


def _parse(data: bytes, source: str) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}") from None


def read_tasks(path: Path) -> Tasks:
    return as_tasks(_parse(read_bytes(path, MAX_BYTES), str(path)), str(path))


def read_record(path: Path) -> list[dict[str, Any]]:
    """The changes in a tasks.jsonl. The last line for an iteration counts; one with no tasks takes it back."""
    changes = {}
    for number, line in enumerate(read_bytes(path, MAX_RECORD_BYTES).splitlines(), 1):
        if line.strip():
            change = _parse(line, where := f"{path}, line {number}")
            if not isinstance(change, dict) or type(change.get("iteration")) is not int or "tasks" not in change:
                raise UsageError(f'{where} must be like {{"iteration": 1, "tasks": [{{"goal": 1}}]}}.')
            changes[change["iteration"]] = change | {"tasks": change["tasks"] and as_tasks(change["tasks"], where)}
    return [change for _, change in sorted(changes.items()) if change["tasks"]]


def resolve_tasks(tasks: Any) -> Any:
    """Reads a file, so that the run no longer needs it. Gives a list, a dict by iteration, a function or its name."""
    if isinstance(tasks, str) and tasks.endswith(".jsonl"):
        return {"changes": [{"iteration": c["iteration"], "tasks": c["tasks"]} for c in read_record(Path(tasks))]}
    if isinstance(tasks, str):
        names_code = ":" in tasks and tasks.rpartition(":")[2].isidentifier() and not Path(tasks).exists()
        return tasks if names_code else read_tasks(Path(tasks))
    if tasks is None or callable(tasks) or (isinstance(tasks, dict) and tasks.keys() == {"changes"}):
        return tasks
    return as_tasks(tasks)


class Curriculum:
    """Iterations count from 1. A change by hand ends the task function's say."""

    def __init__(self, source: Any, seed: int) -> None:
        self._seed = seed
        self._function: Callable[..., Any] | None = None
        self.changes: dict[int, Tasks] = {}
        if isinstance(source, dict):
            self.changes = {change["iteration"]: as_tasks(change["tasks"]) for change in source["changes"]}
        elif isinstance(source, list | tuple):
            self.changes = {1: tuple(source)}
        elif source is not None:
            self._function = source if callable(source) else find_callable(source)
        self.by_hand: set[int] = set()
        self.steady = not self._function and self.changes.keys() <= {1}

    def take_up(self, record: list[dict[str, Any]], done: int) -> None:
        self.changes |= {change["iteration"]: change["tasks"] for change in record if change["iteration"] > done}
        self.by_hand |= {change["iteration"] for change in record if change.get("by_hand")}

    def set(self, iteration: int, tasks: Tasks) -> None:
        self.changes[iteration] = tasks
        self.by_hand.add(iteration)

    def take_back(self, iteration: int) -> None:
        del self.changes[iteration]
        self.by_hand.remove(iteration)

    def tasks_for(self, iteration: int) -> Tasks | None:
        """None where they stay as they were."""
        self.changes.pop(iteration - 1, None)
        if iteration in self.changes or not self._function or any(at <= iteration for at in self.by_hand):
            return self.changes.get(iteration)
        return as_tasks(self._function(np.random.default_rng([self._seed, 2, iteration])), "The task function's result")
