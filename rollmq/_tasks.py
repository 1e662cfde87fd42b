"""Where a run's tasks come from, iteration by iteration."""

import inspect
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rollmq._gathering import read_bytes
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


def _parse(data: bytes | str, source: str) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_no_repeats)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        found = repr(rest[:30]) if (rest := error.doc[error.pos :].strip()) else "the end"
        raise UsageError(
            f"{source} is not valid JSON. {error.msg} at {line}column {error.colno}, where it found {found}. "
            "JSON allows no comments, and no comma after a last item."
            if error.doc.strip()
            else f"{source} is empty."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}") from None


def read_tasks(path: Path) -> Tasks:
    if str(path).startswith(("[", "{")) and not os.path.exists(path):
        raise UsageError("Tasks come from a file. Save that JSON as tasks.json, and name it.")
    if os.path.isdir(path):
        raise UsageError(
            f"{path} is a folder. Name the tasks' file; in `rollmq tasks` it comes before the run's folder."
        )
    return as_tasks(_parse(read_bytes(path, MAX_BYTES), str(path)), str(path))


def _change(change: Any, where: str) -> dict[str, Any]:
    number = change.get("iteration") if isinstance(change, dict) else None
    if type(number) is not int or number < 1 or "tasks" not in change:
        raise UsageError(
            f'{where} must be like {{"iteration": 1, "tasks": [{{"goal": 1}}]}}, with an integer from 1 up.'
        )
    return change if change["tasks"] is None else change | {"tasks": as_tasks(change["tasks"], f"{where}, tasks")}


def read_record(path: Path) -> list[dict[str, Any]]:
    """The changes in a tasks.jsonl. The last line for an iteration counts; one with null tasks takes it back."""
    try:
        text = read_bytes(path, MAX_RECORD_BYTES).decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text, which JSON Lines requires. Save it as UTF-8.") from None
    changes = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            change = _change(_parse(line.rstrip(), where := f"{path}, line {number}"), where)
            changes[change["iteration"]] = change
    return [change for _, change in sorted(changes.items()) if change["tasks"]]


def resolve_tasks(tasks: Any) -> Any:
    """Reads a file, so that the run no longer needs it. Gives a list, a dict by iteration, a function or its name."""
    if isinstance(tasks, str) and tasks.lower().endswith(".jsonl"):
        if not (record := read_record(Path(tasks))):
            raise UsageError(f"{tasks} holds no tasks.")
        return {"changes": [{"iteration": change["iteration"], "tasks": change["tasks"]} for change in record]}
    if isinstance(tasks, str):
        names_code = ":" in tasks and tasks.rpartition(":")[2].isidentifier() and not os.path.exists(tasks)
        return tasks if names_code else read_tasks(Path(tasks))
    if isinstance(tasks, dict) and tasks.keys() == {"changes"} and isinstance(tasks["changes"], list):
        return {"changes": [_change(change, f"tasks: change {i}") for i, change in enumerate(tasks["changes"])]}
    return tasks if tasks is None or callable(tasks) else as_tasks(tasks)


class Curriculum:
    """Iterations count from 1. A change by hand ends the task function's say."""

    def __init__(self, source: Any, seed: int) -> None:
        self._seed = seed
        self._function: Callable[..., Any] | None = None
        self.planned: dict[int, Tasks] = {}
        if isinstance(source, dict):
            self.planned = {c["iteration"]: tuple(c["tasks"]) for c in source["changes"] if c["tasks"]}
        elif isinstance(source, list | tuple):
            self.planned = {1: tuple(source)}
        elif source is not None:
            self._function = source if callable(source) else find_callable(source)
            try:
                inspect.signature(self._function).bind(None)
            except TypeError:
                raise UsageError("A task function takes one argument, a NumPy generator: def tasks(rng).") from None
        self.by_hand: dict[int, Tasks] = {}  # kept apart, so that the plan still holds where one is rejected
        self.steady = not self._function and self.planned.keys() <= {1}

    def take_up(self, record: list[dict[str, Any]], done: int) -> None:
        self.planned |= {c["iteration"]: c["tasks"] for c in record if c["iteration"] > done and not c.get("by_hand")}
        self.by_hand |= {c["iteration"]: c["tasks"] for c in record if c.get("by_hand")}

    def tasks_for(self, iteration: int) -> Tasks | None:
        """None where they stay as they were."""
        tasks = self.by_hand.get(iteration) or self.planned.get(iteration)
        if tasks or not self._function or any(at <= iteration for at in self.by_hand):
            return tasks
        return as_tasks(self._function(np.random.default_rng([self._seed, 2, iteration])), "The task function's result")
