"""Checks that users' values which travel and are stored as JSON, tasks and env arguments, really are JSON."""

import json
from typing import Any

from rollmq.schemas.errors import UsageError
from rollmq.schemas.wire.orders import Task

MAX_BYTES = 4 << 20
MAX_DEPTH = 32


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _check(value: Any, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise ValueError("its keys must be strings")
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _check(child, depth + 1)


def as_json(value: Any, what: str) -> Any:
    """A copy, as the worker will see it."""
    try:
        _check(value, 0)
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, default=_listed).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} must be JSON (text, finite numbers, lists, objects), but {error}.") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{what} takes {len(text):,} bytes, and the limit is {MAX_BYTES:,}. Pass a path instead.")
    return json.loads(text)


def as_tasks(tasks: Any, source: str = "tasks") -> tuple[Task, ...]:
    if not isinstance(tasks, list | tuple) or not tasks:
        raise UsageError(f'{source} must be a list of one or more objects, like [{{"goal": 1}}], not {tasks!r:.60}.')
    for index, task in enumerate(tasks):
        if not isinstance(task, dict):
            raise UsageError(f'{source}: entry {index} is {task!r:.60}, but a task is an object, like {{"goal": 1}}.')
    return tuple(as_json([as_json(task, f"{source}: entry {i}") for i, task in enumerate(tasks)], source))
