"""What `rollmq.iterate` yields."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from rollmq.learner.storage import kept_policies
from rollmq.learner.storage.kept_policies import KeptPolicy
from rollmq.learner.storage.tasks_file import Tasks
from rollmq.schemas.errors import UsageError
from rollmq.schemas.json_checks import as_tasks

MAX_NAME = 200


class Run(Protocol):
    def set_tasks(self, tasks: Tasks) -> None: ...

    def rests_after(self, iteration: int) -> bool:
        """Whether the run's weights and its last line of metrics are still that iteration's."""

    def kept_policy(self) -> KeptPolicy: ...

    def loaded_policy(self) -> Any: ...

    def add_metrics(self, values: dict[str, float]) -> None: ...


@dataclass(frozen=True)
class Iteration:
    metrics: dict[str, Any]  # this iteration's line of metrics.jsonl
    out: str
    _run: Run = field(repr=False)
    _number: int = field(repr=False)

    @cached_property
    def policy(self) -> Any:
        """This iteration's weights, as `rollmq.load` returns them. With several policies, a dict of those."""
        return self._current("policy").loaded_policy()

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds numbers to this iteration's line of metrics.jsonl, and sends them to the trackers."""
        if not isinstance(values, Mapping):
            raise UsageError(f'`log` takes a dict of numbers, such as {{"mine": 1.0}}, not {values!r:.80}.')
        checked = {_name(name): _number(name, value) for name, value in values.items()}
        self._current("log").add_metrics(checked)
        self.metrics.update(checked)

    def save(self, folder: str | os.PathLike) -> None:
        """Keeps this iteration's policy in a new folder, which every command that takes a run accepts."""
        kept_policies.write_new(Path(folder).expanduser(), self._current("save").kept_policy())

    def set_tasks(self, tasks: Any) -> None:
        """Changes the tasks from the next iteration on."""
        self._run.set_tasks(as_tasks(tasks))

    def _current(self, member: str) -> Run:
        if not self._run.rests_after(self._number):
            raise UsageError(
                f"The run has gone on since iteration {self._number}. Use `iteration.{member}` before the loop asks "
                "for the next one."
            )
        return self._run


def _name(name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise UsageError(f"A metric's name is printable text of up to {MAX_NAME} characters, not {name!r:.80}.")
    return name


def _number(name: str, value: Any) -> float:
    plain = value.item() if getattr(value, "shape", None) in ((), (1,)) else value  # of NumPy or torch
    if not isinstance(plain, numbers.Real):
        raise UsageError(f"`log` takes single numbers, but {name!r} is {value!r:.80}.")
    return int(plain) if isinstance(plain, numbers.Integral) and abs(int(plain)) < 1 << 63 else float(plain)
