"""Changes of tasks in a live run, from `set_tasks` or `rollmq tasks`. An env may reject one, which undoes it."""

import logging
import reprlib
from typing import Any

from rollmq.learner.collection.control_link import LiveStatus
from rollmq.learner.events.event import Event
from rollmq.learner.storage.run_folder import RunFolder
from rollmq.learner.storage.tasks_file import Tasks
from rollmq.learner.training.tasks.schedule import TaskSchedule
from rollmq.schemas.errors import Error
from rollmq.schemas.settings import TrainSettings

log = logging.getLogger("rollmq")

KEPT_ANSWERS = 8


class TaskChanges:
    def __init__(self, schedule: TaskSchedule, settings: TrainSettings, folder: RunFolder, status: LiveStatus) -> None:
        self._schedule, self._settings, self._folder, self._status = schedule, settings, folder, status
        self._request: tuple[str, int] | None = None  # of `rollmq tasks`, with its iteration, until it is answered
        self._answers: dict[str, dict[str, Any]] = {}

    def add(self, iteration: int, tasks: Tasks) -> None:
        self._folder.append_tasks(iteration, tasks, by_hand=True)
        self._schedule.by_hand[iteration] = tasks
        self.announce(iteration, tasks)

    def announce(self, iteration: int, tasks: Tasks) -> None:
        more = f" and {len(tasks) - 3:,} more" * (len(tasks) > 3)
        shown = ", ".join(map(reprlib.repr, tasks[:3]))
        self._status.events.append(Event("tasks", f"The tasks from iteration {iteration:,} on are {shown}{more}."))

    def take_request(self, iteration: int) -> None:
        """Gives this iteration the tasks that `rollmq tasks` has sent, if it has sent any."""
        new = self._status.new_tasks
        if new and self._settings.ranks == 1 and not self._request and new.request not in self._answers:
            self._request = new.request, iteration
            self.add(iteration, new.tasks)

    def unconfirmed(self, next_iteration: int) -> list[int]:
        """The iterations of the changes that an env may yet reject. Ranks could not take one back together."""
        if self._settings.ranks > 1:
            return []
        lag = self._settings.lag
        return [at for at in self._schedule.by_hand if at == next_iteration or 1 < at < next_iteration <= at + lag]

    def confirm(self, next_iteration: int) -> None:
        """Answers `rollmq tasks` once a batch has been sampled with its tasks."""
        if self._request and (at := self._request[1]) not in self.unconfirmed(next_iteration):
            self._answer({"iteration": at + self._settings.lag if at > 1 else at})

    def reject(self, since: int, iteration: int, error: Error) -> None:
        """Takes back the changes from the iteration `since` up to the one that failed."""
        text = f"The new tasks were rejected, and the run keeps its old ones. {error}"
        log.warning("%s", text)
        self._status.events.append(Event("tasks", text, warning=True))
        for at in range(since, iteration + 1):
            self._folder.append_tasks(at, None)
            self._schedule.by_hand.pop(at, None)
        if self._request and self._request[1] >= since:
            self._answer({"error": str(error)})

    def _answer(self, answer: dict[str, Any]) -> None:
        assert self._request
        # Several are kept, because a sender repeats its request until it has seen the answer.
        self._answers = dict([*self._answers.items(), (self._request[0], answer)][-KEPT_ANSWERS:])
        self._status.training = self._status.training | {"tasks": self._answers}
        self._request = None
