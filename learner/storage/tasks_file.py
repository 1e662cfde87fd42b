"""Reading tasks: a JSON list of them, and the record of changes that a run keeps in tasks.jsonl."""

import json
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollmq.learner.storage.file_io import read_bytes
from rollmq.schemas.errors import UsageError
from rollmq.schemas.json_checks import MAX_BYTES, as_tasks
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.stored_tasks import stored_form

Tasks = tuple[Task, ...]

MAX_LINE_CHARACTERS = 16 * MAX_BYTES
REMEMBERED_BYTES = 16 * MAX_BYTES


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


class TaskRecord:
    """Changes of tasks, in their sequence. A large task or list is spelled out once, and after that named by its hash.

    A writer and a reader forget the same ones, so that neither grows with the length of a run.
    """

    def __init__(self) -> None:
        self._known: OrderedDict[str, tuple[Any, int]] = OrderedDict()  # with its size; the last used comes last
        self._bytes = 0
        self.has_hashes = False  # whether it has read any

    def shortened(self, tasks: Tasks) -> list[Task | str] | str:
        """The next change's tasks, as they are written."""
        if not (stored := stored_form(tasks)):
            return list(tasks)
        if stored.name in self._known:
            self._known.move_to_end(stored.name)
            return stored.name
        entries = [own.name if (own := stored_form(task)) and own.name in self._known else task for task in tasks]
        self._remember(tasks)
        return entries

    def checked(self, change: Any, where: str) -> dict[str, Any]:
        """The next change as it was written, with its tasks spelled out."""
        number = change.get("iteration") if isinstance(change, dict) else None
        if type(number) is not int or number < 1 or "tasks" not in change:
            raise UsageError(
                f'{where} must be like {{"iteration": 1, "tasks": [{{"goal": 1}}]}}, with an integer from 1 up.'
            )
        if (given := change["tasks"]) is None:
            return change
        if isinstance(tasks := self._looked_up(given, where), tuple) and tasks is not given:
            self._known.move_to_end(given)
            return change | {"tasks": tasks}
        if isinstance(tasks, list | tuple):
            tasks = [self._looked_up(entry, where) for entry in tasks]
        return change | {"tasks": self._remember(as_tasks(tasks, f"{where}, tasks"))}

    def _looked_up(self, value: Any, where: str) -> Any:
        if not (isinstance(value, str) and value.startswith("sha256-")):
            return value
        if value not in self._known:
            raise UsageError(
                f"{where} names the tasks {value:.80}, and no change shortly before it has them. If one was edited or "
                "removed, put the tasks themselves in place of their hash."
            )
        self.has_hashes = True
        return self._known[value][0]

    def _remember(self, tasks: Tasks) -> Tasks:
        """Returns an equal list, which shares its large tasks with the earlier ones."""
        return self._shared(tuple(map(self._shared, tasks)))

    def _shared(self, value: Any) -> Any:
        if not (stored := stored_form(value)):
            return value
        if stored.name not in self._known:
            self._known[stored.name] = value, len(stored.data)
            self._bytes += len(stored.data)
        self._known.move_to_end(stored.name)
        while self._bytes > REMEMBERED_BYTES:
            self._bytes -= self._known.popitem(last=False)[1][1]
        return self._known[stored.name][0]


def read_task_changes(path: Path, done: float = 0, record: TaskRecord | None = None) -> list[dict[str, Any]]:
    """The changes in a tasks.jsonl. The last line for an iteration counts; one with null tasks takes it back.

    Of those up to the iteration `done` that were not made by hand, it keeps only the last.
    """
    record, changes, last_past = record or TaskRecord(), dict[int, dict[str, Any]](), 0
    for where, line in _lines(path):
        change = record.checked(_parse(line, where), where)
        changes[number := change["iteration"]] = change
        if last_past < number <= done and change["tasks"] and not change.get("by_hand"):
            if last_past and not changes[last_past].get("by_hand"):
                del changes[last_past]
            last_past = number
    return [change for _, change in sorted(changes.items()) if change["tasks"]]


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Those that are not blank, each after the words that say where it is."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise UsageError(f"{path}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                if line.strip():
                    yield f"{path}, line {number}", line.rstrip()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text, which JSON Lines requires. Save it as UTF-8.") from None
