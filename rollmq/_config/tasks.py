"""From the setting `tasks`, in any of its forms, to a schedule."""

import inspect
import os
from pathlib import Path
from typing import Any

from rollmq.learner.storage.tasks_file import checked_change, read_task_changes, read_tasks
from rollmq.learner.training.tasks.schedule import TaskSchedule
from rollmq.schemas.errors import UsageError
from rollmq.schemas.json_checks import as_tasks
from rollmq.workers.user_code.importing import find_callable


def resolve_tasks(tasks: Any) -> Any:
    """Reads a file, so that the run no longer needs it. Gives a list, a dict by iteration, a function or its name."""
    if isinstance(tasks, str) and tasks.lower().endswith(".jsonl"):
        if not (record := read_task_changes(Path(tasks))):
            raise UsageError(f"{tasks} holds no tasks.")
        return {"changes": [{"iteration": change["iteration"], "tasks": change["tasks"]} for change in record]}
    if isinstance(tasks, str):
        names_code = ":" in tasks and tasks.rpartition(":")[2].isidentifier() and not os.path.exists(tasks)
        return tasks if names_code else read_tasks(Path(tasks))
    if isinstance(tasks, dict) and tasks.keys() == {"changes"} and isinstance(tasks["changes"], list):
        return {"changes": [checked_change(change, f"tasks: change {i}") for i, change in enumerate(tasks["changes"])]}
    return tasks if tasks is None or callable(tasks) else as_tasks(tasks)


def task_schedule(resolved: Any, seed: int) -> TaskSchedule:
    """From what `resolve_tasks` gives."""
    if resolved is None:
        return TaskSchedule(seed)
    if isinstance(resolved, dict):
        return TaskSchedule(
            seed, {one["iteration"]: tuple(one["tasks"]) for one in resolved["changes"] if one["tasks"]}
        )
    if isinstance(resolved, list | tuple):
        return TaskSchedule(seed, {1: tuple(resolved)})
    function = resolved if callable(resolved) else find_callable(resolved)
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise UsageError("A task function takes one argument, a NumPy generator: def tasks(rng).") from None
    return TaskSchedule(seed, function=function)
