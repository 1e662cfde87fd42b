"""Which tasks a run has at each iteration. Iterations count from 1."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollmq.learner.storage.tasks_file import Tasks
from rollmq.learner.training.seed_sequences import SeedFor
from rollmq.schemas.json_checks import as_tasks


@dataclass
class TaskSchedule:
    seed: int
    planned: dict[int, Tasks] = field(default_factory=dict)  # by the iteration at which they begin
    function: Callable[[np.random.Generator], Any] | None = None  # draws each iteration's, until a change by hand
    by_hand: dict[int, Tasks] = field(default_factory=dict)  # apart, so that the schedule holds if one is rejected

    @property
    def constant(self) -> bool:
        return not self.function and self.planned.keys() <= {1}

    def resume(self, changes: list[dict[str, Any]], iterations_done: int) -> None:
        """Takes up the changes that an earlier start of the run has recorded."""
        for change in changes:
            if change.get("by_hand"):
                self.by_hand[change["iteration"]] = change["tasks"]
            elif change["iteration"] > iterations_done:
                self.planned[change["iteration"]] = change["tasks"]

    def tasks_for(self, iteration: int) -> Tasks | None:
        """None if they stay as they were."""
        tasks = self.by_hand.get(iteration) or self.planned.get(iteration)
        if tasks or not self.function or any(changed_at <= iteration for changed_at in self.by_hand):
            return tasks
        rng = np.random.default_rng([self.seed, SeedFor.TASKS, iteration])
        return as_tasks(self.function(rng), "The task function's result")
