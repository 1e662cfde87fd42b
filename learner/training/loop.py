"""The training loop: iteration after iteration, with the metrics, recordings and checkpoints that go to its folder."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.collection.snapshot import MAX_REASONS, DropCounters
from rollmq.learner.storage.checkpoint import TrainingState, weights_sha256
from rollmq.learner.storage.run_folder import RunFolder
from rollmq.learner.storage.tasks_file import Tasks, read_task_changes
from rollmq.learner.training.episode_statistics import mean_return
from rollmq.learner.training.tasks.live_changes import TaskChanges
from rollmq.learner.training.tasks.schedule import TaskSchedule
from rollmq.learner.training.throughput import Throughput
from rollmq.learner.training.trainer import Trainer
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import EnvError, Error, UsageError
from rollmq.schemas.json_checks import as_tasks
from rollmq.schemas.run_file_names import METRICS, TASKS

log = logging.getLogger("rollmq")

Observer = Callable[[dict[str, Any]], None]  # it is given each iteration's metrics


class RunningFleet(NamedTuple):
    """What the loop is given once a run's processes have been started."""

    sampler: BatchSampler
    address: Mapping[str, str] = {}  # at which `rollmq status` finds the run
    observers: Sequence[Observer] = ()


StartFleet = Callable[[Path, TrainingState | None], AbstractContextManager[RunningFleet]]


@dataclass(frozen=True)
class Result:
    steps: int
    iterations: int
    steps_per_second: float
    mean_return: float  # NaN until an episode has ended
    weights_sha256: str
    out: str
    bit_exact: bool  # false for a stream, and for any of the `inexact_reasons`
    inexact_restarts: int
    inexact_reasons: tuple[str, ...]  # the first ten
    dropped_rows: int
    late_rewards: int
    expired_episodes: int  # of external simulators


@dataclass(frozen=True)
class Iteration:
    metrics: dict[str, Any]  # this iteration's line of metrics.jsonl
    out: str
    _run: "TrainingRun" = field(repr=False)

    def set_tasks(self, tasks: Any) -> None:
        """Changes the tasks from the next iteration on."""
        self._run.set_tasks(as_tasks(tasks))


class TrainingRun:
    """Nothing starts before `iterations` is iterated. However that ends, the folder can then be resumed."""

    def __init__(
        self,
        config: TrainerConfig,
        schedule: TaskSchedule,
        stored_settings: Mapping[str, Any],
        choose_folder: Callable[[], Path],
        start_fleet: StartFleet,
    ) -> None:
        self.settings, self._config, self._schedule = config.settings, config, schedule
        self._stored_settings, self._choose_folder, self._start_fleet = stored_settings, choose_folder, start_fleet
        self._throughput = Throughput()
        self._saved_iteration = -1
        self.saved = False  # whether this start has written a checkpoint
        self.on_stop: Callable[[], None] = lambda: None  # called before the last checkpoint is written

    @property
    def iterations_done(self) -> int:
        return self._trainer.checkpoint.state.iteration

    @property
    def share_done(self) -> float:
        if self.settings.iterations:
            return self.iterations_done / self.settings.iterations
        return self._trainer.steps / self.settings.steps

    def set_tasks(self, tasks: Tasks) -> None:
        self._task_changes.add(self.iterations_done + 1, tasks)

    def iterations(self) -> Generator[Iteration, None, None]:
        ranks = self._config.process_group
        with contextlib.ExitStack() as stack:
            fleet = self._start(stack)
            try:
                with ranks.guarded():
                    yield from self._loop(fleet)
            except BaseException as error:
                self.on_stop()
                self._save_after(error)
                raise
            self.on_stop()
            self._save()
            progress = self._trainer.checkpoint.state.progress
            self._inexact_reasons = tuple(dict.fromkeys(itertools.chain(*ranks.gather(progress.inexact_reasons))))
            by_rank = ranks.gather(msgspec.to_builtins(progress.snapshot.drops))
            self._drops = functools.reduce(DropCounters.plus, msgspec.convert(by_rank, list[DropCounters]))

    def _start(self, stack: contextlib.ExitStack) -> RunningFleet:
        settings, ranks = self.settings, self._config.process_group
        self.folder = stack.enter_context(contextlib.closing(RunFolder(self._choose_folder(), settings.resume)))
        stack.enter_context(ranks.joined(self._config.device, settings.wait + settings.step_timeout))
        checkpoint = self.folder.load(ranks.gather)
        done = checkpoint.state.iteration if checkpoint else 0

        fleet = stack.enter_context(self._start_fleet(self.folder.path, checkpoint.state if checkpoint else None))
        status = fleet.sampler.collector.status
        status.training = {"iteration": done, "ranks": ranks.size}
        self.folder.announce(fleet.address)
        self._task_changes = TaskChanges(self._schedule, settings, self.folder, status)
        with ranks.guarded():
            self._trainer = Trainer(fleet.sampler, self._config, checkpoint)
        self._trainer.graphs()  # a policy that does not export fails here, before the folder holds a run

        self.folder.resume_from(done, self._trainer.replay_buffers)
        self.folder.write_settings({**self._stored_settings, "engine": self._trainer.engine_name})
        if (self.folder.path / TASKS).exists():
            self._schedule.resume(read_task_changes(self.folder.path / TASKS), done)
        if not done:
            self._save()
        else:
            self._saved_iteration = done
            if self.share_done >= 1:
                log.warning("This run has already ended. Raise --steps or --iterations to train it further")
        return fleet

    def _loop(self, fleet: RunningFleet) -> Generator[Iteration, None, None]:
        status, saved_at = fleet.sampler.collector.status, time.monotonic()
        while self.share_done < 1:
            if (metrics := self._iterate()) is None:
                continue
            for observer in fleet.observers:
                observer(metrics)
            self._task_changes.confirm(self.iterations_done + 1)
            shown = {key: metrics[key] for key in ("iteration", "mean_return", "steps_per_second")}
            status.training = status.training | shown
            if any(self._config.process_group.gather(time.monotonic() - saved_at >= self.settings.checkpoint_seconds)):
                self._save()
                saved_at = time.monotonic()
            yield Iteration(metrics, str(self.folder.path), self)

    def _iterate(self) -> dict[str, Any] | None:
        """Returns the iteration's metrics, or None if new tasks were rejected and it must be done again."""
        trainer, number = self._trainer, self.iterations_done + 1
        self._task_changes.take_request(number)
        tasks, by_hand = self._schedule.tasks_for(number), number in self._schedule.by_hand
        try:
            checkpoint, metrics = trainer.iterate(tasks, self.share_done, unconfirmed_tasks=by_hand)
        except (EnvError, UsageError) as error:
            # An env may take a task and fail later. If the tasks were not the cause, it fails again without them.
            if not (unconfirmed := self._task_changes.unconfirmed(number)):
                raise
            since = min(unconfirmed)
            self._task_changes.reject(since, number, error)
            trainer.withdraw_tasks(number - since)
            if since < number:  # a checkpoint since then has the rejected tasks
                self._save()
            return None
        if tasks and not by_hand:
            self.folder.append(TASKS, {"iteration": number, "tasks": tasks})
        metrics["steps_per_second"] = self._throughput.mark(metrics["steps"], trainer.steps)
        self.folder.append(METRICS, metrics)
        if self.settings.record:
            self.folder.record(number, trainer.batches, checkpoint.state.progress.last.tasks)
        trainer.checkpoint = checkpoint
        return metrics

    def _save(self) -> None:
        trainer = self._trainer
        # Saving one iteration twice would push out the one before, which may be the last that another rank has.
        if self.settings.ranks == 1 or self.iterations_done != self._saved_iteration:
            self.folder.save(trainer.checkpoint, trainer.onnx_files(), trainer.replay_buffers)
        self.saved, self._saved_iteration = True, self.iterations_done

    def _save_after(self, cause: BaseException) -> None:
        try:
            self._trainer.roll_back()
            self.folder.trim(METRICS, self.iterations_done)
            self._save()
        except Error:
            if not isinstance(cause, Error):
                raise

    def result(self) -> Result:
        """Once `iterations` has reached its end."""
        checkpoint, drops = self._trainer.checkpoint, self._drops
        return Result(
            steps=self._trainer.steps,
            iterations=self.iterations_done,
            steps_per_second=self._throughput.value,
            mean_return=mean_return(checkpoint.state.statistics.values()),
            weights_sha256=weights_sha256(checkpoint),
            out=str(self.folder.path),
            bit_exact=not (self._inexact_reasons or self.settings.streams),
            inexact_restarts=drops.inexact_restarts,
            inexact_reasons=self._inexact_reasons[:MAX_REASONS],
            dropped_rows=drops.dropped_rows,
            late_rewards=drops.late_rewards,
            expired_episodes=drops.expired_episodes,
        )
