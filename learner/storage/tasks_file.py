"""Reading tasks: a JSON list of them, and the record of changes that a run keeps in tasks.jsonl."""

import io
import json
import os
from pathlib import Path
from typing import Any

from rollmq.learner.storage.file_io import read_bytes
from rollmq.schemas.errors import UsageError
from rollmq.schemas.json_checks import MAX_BYTES, as_tasks
from rollmq.schemas.wire.orders import Task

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


def checked_change(change: Any, where: str) -> dict[str, Any]:
    number = change.get("iteration") if isinstance(change, dict) else None
    if type(number) is not int or number < 1 or "tasks" not in change:
        raise UsageError(
            f'{where} must be like {{"iteration": 1, "tasks": [{{"goal": 1}}]}}, with an integer from 1 up.'
        )
    return change if change["tasks"] is None else change | {"tasks": as_tasks(change["tasks"], f"{where}, tasks")}


def read_task_changes(path: Path) -> list[dict[str, Any]]:
    """The changes in a tasks.jsonl. The last line for an iteration counts; one with null tasks takes it back."""
    try:
        text = read_bytes(path, MAX_RECORD_BYTES).decode("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text, which JSON Lines requires. Save it as UTF-8.") from None
    changes = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            change = checked_change(_parse(line.rstrip(), where := f"{path}, line {number}"), where)
            changes[change["iteration"]] = change
    return [change for _, change in sorted(changes.items()) if change["tasks"]]
