"""From the setting `tasks`, in any of its forms, to a schedule."""

import inspect
import os
from pathlib import Path
from typing import Any

from rollmq.learner.storage.tasks_file import TaskRecord, read_task_changes, read_tasks
from rollmq.learner.training.tasks.schedule import TaskSchedule
from rollmq.schemas.errors import UsageError
from rollmq.schemas.json_checks import as_tasks
from rollmq.workers.user_code.importing import find_callable


def resolve_tasks(tasks: Any) -> Any:
    """Reads a file, so that the run no longer needs it. Gives a list, a dict by iteration, a function or its name."""
    if isinstance(tasks, str) and tasks.lower().endswith(".jsonl"):
        if not (changes := read_task_changes(Path(tasks), record=(record := TaskRecord()))):
            raise UsageError(f"{tasks} holds no tasks.")
        return _as_stored([{"iteration": one["iteration"], "tasks": one["tasks"]} for one in changes], record)
    if isinstance(tasks, str):
        names_code = ":" in tasks and tasks.rpartition(":")[2].isidentifier() and not os.path.exists(tasks)
        return tasks if names_code else read_tasks(Path(tasks))
    if isinstance(tasks, dict) and tasks.keys() == {"changes"} and isinstance(tasks["changes"], list):
        return _as_stored(_checked(tasks["changes"], record := TaskRecord()), record)
    return tasks if tasks is None or callable(tasks) else as_tasks(tasks)


def _checked(changes: list[Any], record: TaskRecord) -> list[dict[str, Any]]:
    return [record.checked(change, f"tasks: change {index}") for index, change in enumerate(changes)]


def _as_stored(changes: list[dict[str, Any]], read_by: TaskRecord) -> dict[str, Any]:
    """With hashes if they came with some. Others keep the form in which runs have stored them."""
    if read_by.has_hashes:
        writer = TaskRecord()
        changes = [change | {"tasks": change["tasks"] and writer.shortened(change["tasks"])} for change in changes]
    return {"changes": changes}


def task_schedule(resolved: Any, seed: int) -> TaskSchedule:
    """From what `resolve_tasks` gives."""
    if resolved is None:
        return TaskSchedule(seed)
    if isinstance(resolved, dict):
        changes = _checked(resolved["changes"], TaskRecord())
        return TaskSchedule(seed, {one["iteration"]: one["tasks"] for one in changes if one["tasks"]})
    if isinstance(resolved, list | tuple):
        return TaskSchedule(seed, {1: tuple(resolved)})
    function = resolved if callable(resolved) else find_callable(resolved)
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise UsageError("A task function takes one argument, a NumPy generator: def tasks(rng).") from None
    return TaskSchedule(seed, function=function)
