"""The training loop: iteration after iteration, with the metrics, recordings and checkpoints that go to its folder."""

import contextlib
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollmq.learner.algorithms import scheduled_values
from rollmq.learner.algorithms.defaults import DQN
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.collection.snapshot import MAX_REASONS, DropCounters
from rollmq.learner.events.event import Event
from rollmq.learner.events.writer import EventWriter, ending
from rollmq.learner.storage.checkpoint import Checkpoint, TrainingState, weights_sha256
from rollmq.learner.storage.initial_weights import InitialWeights
from rollmq.learner.storage.kept_policies import SCORE, Keeper, KeptPolicy, changed_evaluation, crosses, warn_of_exports
from rollmq.learner.storage.metrics_line import bounded
from rollmq.learner.storage.run_folder import RunFolder
from rollmq.learner.storage.tasks_file import Tasks
from rollmq.learner.training.episode_statistics import episode_metrics, mean_return
from rollmq.learner.training.evaluation import PREFIX, Evaluator, in_words
from rollmq.learner.training.iteration import Iteration
from rollmq.learner.training.tasks.live_changes import TaskChanges
from rollmq.learner.training.tasks.schedule import TaskSchedule
from rollmq.learner.training.throughput import Throughput
from rollmq.learner.training.trainer import Trainer
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import EnvError, Error, UsageError
from rollmq.schemas.run_file_names import METRICS

log = logging.getLogger("rollmq")

Observer = Callable[[dict[str, Any]], None]  # it is given each iteration's metrics


class RunningFleet(NamedTuple):
    """What the loop is given once a run's processes have been started."""

    sampler: BatchSampler
    address: Mapping[str, str] = {}  # at which `rollmq status` finds the run
    observers: Sequence[Observer] = ()
    evaluator: Evaluator | None = None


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
    episode_metrics: dict[str, float]  # any `success_rate`, and "episode/KEY" for each --episode-key

    @property
    def success_rate(self) -> float | None:
        return self.episode_metrics.get("success_rate")


@dataclass(frozen=True)
class TrainingPlan:
    """All that a run needs, checked before anything starts."""

    env: Any
    config: TrainerConfig
    schedule: TaskSchedule
    stored_settings: Mapping[str, Any]  # for settings.json
    earlier_settings: Mapping[str, Any] | None  # those that the folder of a resumed run has
    choose_folder: Callable[[], Path]
    initial_weights: Callable[[], InitialWeights | None]  # for a run that has no checkpoint yet


class TrainingRun:
    """Nothing starts before `iterations` is iterated. However that ends, the folder can then be resumed."""

    def __init__(self, plan: TrainingPlan, start_fleet: StartFleet, load: Callable[[KeptPolicy], Any]) -> None:
        """`load` makes an iteration's `policy`."""
        self.plan, self.settings, self._start_fleet, self._load = plan, plan.config.settings, start_fleet, load
        self._config, self._schedule = plan.config, plan.schedule
        self.throughput = Throughput()
        self._saved_iteration = -1
        self._metrics: dict[str, Any] = {}  # the last line of the folder's
        self._logged: dict[str, float] = {}  # those of them that came from the user
        self._steps_before = 0  # that line's iteration
        self._has_reached_goal = False
        self._resting_in: int | None = None  # the thread that has been handed an iteration
        self._has_ended = False
        self.saved = False  # whether this start has written a checkpoint
        self.on_stop: Callable[[], None] = lambda: None  # called before the last checkpoint is written

    @property
    def iterations_done(self) -> int:
        return self._trainer.checkpoint.state.iteration

    @property
    def share_done(self) -> float:
        return 1.0 if self._has_reached_goal else self._share_of(self.settings.iterations, self.settings.steps)

    def _share_of(self, iterations: int | None, steps: int) -> float:
        return self.iterations_done / iterations if iterations else self._trainer.steps / steps

    def _share_at(self, iteration: int, steps: int) -> float:
        return iteration / self.settings.iterations if self.settings.iterations else steps / self.settings.steps

    # Between two iterations.

    @property
    def waits_for_caller(self) -> bool:
        return self._resting_in == threading.get_ident()

    def rests_after(self, iteration: int) -> bool:
        return (self._resting_in is not None or self._has_ended) and self.iterations_done == iteration

    def set_tasks(self, tasks: Tasks) -> None:
        self._task_changes.add(self.iterations_done + 1, tasks)

    def kept_policy(self) -> KeptPolicy:
        return KeptPolicy(self._stored_settings, self._trainer.checkpoint, self._trainer.onnx_files(), self._metrics)

    def loaded_policy(self) -> Any:
        return self._load(self.kept_policy())

    def add_metrics(self, values: dict[str, float]) -> None:
        if self._resting_in is None:
            raise UsageError("The run has ended, and its metrics are closed. Call `iteration.log` inside the loop.")
        for name in values.keys() - self._logged.keys():
            if name in self._metrics or (self.settings.eval_every and name.startswith(PREFIX)):
                raise UsageError(f"{name!r} is kept for the run's own metrics. Log yours under another name.")
        self.folder.amend_metrics(self._metrics, self._metrics | values)
        self._metrics, self._logged = self._metrics | values, self._logged | values
        for observer in self._fleet.observers:
            observer({key: self._metrics[key] for key in ("iteration", "steps")} | values)

    def save_now(self) -> bool:
        """False if it cannot, because ranks save together."""
        if self.settings.ranks == 1 and self._saved_iteration != self.iterations_done:
            self._save()
        return self._saved_iteration == self.iterations_done

    # The loop.

    def iterations(self) -> Generator[Iteration, None, None]:
        ranks = self._config.process_group
        with contextlib.ExitStack() as stack:
            self._start(stack)
            try:
                with ranks.guarded():
                    yield from self._loop()
            except BaseException as error:
                self.on_stop()
                self._save_after(error)
                raise
            self.on_stop()
            self._save()
            self._has_ended = True
            progress = self._trainer.checkpoint.state.progress
            self._inexact_reasons = tuple(dict.fromkeys(itertools.chain(*ranks.gather(progress.inexact_reasons))))
            by_rank = ranks.gather(msgspec.to_builtins(progress.snapshot.drops))
            self._drops = functools.reduce(DropCounters.plus, msgspec.convert(by_rank, list[DropCounters]))

    def _start(self, stack: contextlib.ExitStack) -> None:
        settings, ranks = self.settings, self._config.process_group
        self.folder = stack.enter_context(contextlib.closing(RunFolder(self.plan.choose_folder(), settings.resume)))
        events = stack.enter_context(self._events())
        stack.enter_context(ranks.joined(self._config.device, settings.wait + settings.step_timeout, settings.insecure))
        checkpoint = self.folder.load(ranks.gather)
        done = checkpoint.state.iteration if checkpoint else 0
        steps = checkpoint.state.progress.snapshot.steps(settings.spec()) * settings.ranks if checkpoint else 0
        self.throughput.start_at(steps, self._share_at(done, steps))
        if checkpoint:  # so that a resume which fails to start says so
            events.begin(Event("resumed", f"The run was resumed after iteration {done:,}."))
        initial = None if checkpoint else self.plan.initial_weights()
        self._keeper = Keeper(self.folder.path, settings, self.plan.stored_settings, is_new=not done)

        fleet = stack.enter_context(self._start_fleet(self.folder.path, checkpoint.state if checkpoint else None))
        self._fleet = fleet
        status = fleet.sampler.collector.status
        status.training = {"iteration": done, "ranks": ranks.size}
        status.pace = self.throughput.present
        events.follow(status.events)
        self.folder.announce(fleet.address)
        self._task_changes = TaskChanges(self._schedule, settings, self.folder, status)
        with ranks.guarded():
            self._trainer = Trainer(fleet.sampler, self._config, checkpoint, initial)
        self._trainer.graphs()  # a policy that does not export fails here, before the folder holds a run

        self.folder.resume_from(done, self._trainer.replay_buffers)
        self._stored_settings = {**self.plan.stored_settings, "engine": self._trainer.engine_name}
        self.folder.write_settings(self._stored_settings)
        events.begin(Event("started", "The run started."))
        self._schedule.resume(self.folder.task_changes(done), done)
        if not done:
            self._save()
        else:
            self._saved_iteration = done
            self._take_up_last_iteration(self.plan.earlier_settings or self._stored_settings)

    @contextlib.contextmanager
    def _events(self) -> Iterator[EventWriter]:
        writer = EventWriter(self.folder.path, self.throughput.present)
        try:
            yield writer
        except BaseException as error:
            if isinstance(error, GeneratorExit) and self.share_done >= 1:
                writer.end("finished", self._goal_in_words())
            else:
                writer.end(*ending(error))
            raise
        writer.end("finished", self._goal_in_words())

    def _goal_in_words(self) -> str:
        if self._has_reached_goal:
            return f"Its evaluation reached --stop-at {self.settings.stop_at:g}."
        iterations = self.settings.iterations
        return f"It reached {f'--iterations {iterations:,}' if iterations else f'--steps {self.settings.steps:,}'}."

    def _take_up_last_iteration(self, earlier: Mapping[str, Any]) -> None:
        *before, self._metrics = self.folder.last_metrics(2) or [{}]
        self._steps_before = before[0].get("steps", 0) if before else 0
        if not earlier.get("eval_every") or changed_evaluation(earlier, self._stored_settings):
            self._metrics.pop(SCORE, None)
        self._keep()  # a kill may have come just after the checkpoint
        self._has_reached_goal = any(self._config.process_group.gather(self._reaches_goal()))
        if self.settings.rank:
            return
        if self._has_reached_goal:
            log.warning("This run has already reached --stop-at. Raise that to train it further")
        elif self.share_done >= 1:
            log.warning("This run has already ended. Raise --steps or --iterations to train it further")
        else:
            self._announce_schedules(self._share_of(earlier["iterations"], earlier["steps"]))
            warn_of_exports(self.folder.path)

    def _announce_schedules(self, earlier_share: float) -> None:
        chosen = self._config.hyperparameters
        old, new = (
            scheduled_values(chosen, at) | ({"epsilon": chosen.epsilon(at)} if isinstance(chosen, DQN) else {})
            for at in (earlier_share, self.share_done)
        )
        jumps = [f"{name} from {old[name]:.3g} to {new[name]:.3g}" for name in new if new[name] != old[name]]
        if jumps and earlier_share > self.share_done:
            log.warning(
                "The run is now longer, so its schedules go back: %s. To go on gently, start a new run with "
                "--init-from %s and a small --set %s",
                ", ".join(jumps),
                self.folder.path,
                "explore_share" if isinstance(chosen, DQN) else "lr",
            )

    def _loop(self) -> Generator[Iteration, None, None]:
        status, saved_at = self._fleet.sampler.collector.status, time.monotonic()
        while self.share_done < 1:
            if (metrics := self._iterate()) is None:
                continue
            for observer in self._fleet.observers:
                observer(self._metrics)
            self._task_changes.confirm(self.iterations_done + 1)
            shown = {key: metrics[key] for key in ("iteration", "mean_return", "steps_per_second")}
            status.training = status.training | shown
            # What is kept is never ahead of the checkpoint, because a resumed stream takes another course.
            must_save = bool(self._due()) or time.monotonic() - saved_at >= self.settings.checkpoint_seconds
            saves, goals = zip(*self._config.process_group.gather((must_save, self._reaches_goal())), strict=True)
            self._has_reached_goal = any(goals)
            if any(saves):
                self._save()
                saved_at = time.monotonic()
            if goals[self.settings.rank]:
                log.info("The evaluation's return of %g has reached --stop-at, so the run ends", metrics[SCORE])
            self._resting_in = threading.get_ident()
            try:
                yield Iteration(dict(metrics), str(self.folder.path), self, self.iterations_done)
            except GeneratorExit:
                self._has_ended = True
                raise
            finally:
                self._resting_in = None

    def _iterate(self) -> dict[str, Any] | None:
        """Returns the iteration's metrics, or None if new tasks were rejected and it must be done again."""
        trainer, number = self._trainer, self.iterations_done + 1
        self._task_changes.take_request(number)
        tasks, by_hand = self._schedule.tasks_for(number), number in self._schedule.by_hand
        try:
            checkpoint, metrics = trainer.iterate(tasks, self.share_done, unconfirmed_tasks=by_hand)
            metrics |= self._evaluate(checkpoint, metrics)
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
            self.folder.append_tasks(number, tasks)
            self._task_changes.announce(number, tasks)
        share = self._share_at(number, metrics["steps"])
        metrics["steps_per_second"] = self.throughput.mark(metrics["steps"], trainer.steps, share)
        self.folder.append(METRICS, line := bounded(metrics))
        if self.settings.record:
            self.folder.record(number, trainer.batches, checkpoint.state.progress.last.tasks)
        self._metrics, self._logged, self._steps_before = line, {}, trainer.steps
        trainer.checkpoint = checkpoint
        return metrics

    def _evaluate(self, checkpoint: Checkpoint, training: dict[str, Any]) -> dict[str, Any]:
        """Within the iteration, so that one which is cut short by a fault is done again with its evaluation."""
        if not (evaluator := self._fleet.evaluator):
            return {}
        trainer, tasks, steps = self._trainer, checkpoint.state.progress.tasks, training["steps"]
        evaluator.try_envs(tasks)
        if not crosses(self.settings.eval_every, trainer.steps, steps):
            return {}
        metrics = evaluator.score(trainer.policies_as_saved(), tasks)
        if "success_rate" in training:  # some envs give `is_success` only when it is true
            metrics.setdefault(f"{PREFIX}success_rate", 0.0)
        log.info("Evaluation after %s steps: %s", f"{steps:,}", in_words(metrics))
        return metrics

    def _reaches_goal(self) -> bool:
        goal, score = self.settings.stop_at, self._metrics.get(SCORE)
        return goal is not None and score is not None and score >= goal

    def _due(self) -> list[Path]:
        is_current = self._metrics.get("iteration") == self.iterations_done and not self.settings.rank
        return self._keeper.due(self._metrics, self._steps_before) if is_current else []

    def _keep(self) -> None:
        if folders := self._due():
            kept = self.kept_policy()
            for folder in folders:
                self._keeper.keep(folder, kept)

    def _save(self) -> None:
        trainer = self._trainer
        # Saving one iteration twice would push out the one before, which may be the last that another rank has.
        if self.settings.ranks == 1 or self.iterations_done != self._saved_iteration:
            self.folder.save(trainer.checkpoint, trainer.onnx_files(), trainer.replay_buffers)
        self.saved, self._saved_iteration = True, self.iterations_done
        self._keep()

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
            steps_per_second=self.throughput.value,
            mean_return=mean_return(checkpoint.state.statistics.values()),
            weights_sha256=weights_sha256(checkpoint),
            out=str(self.folder.path),
            bit_exact=not (self._inexact_reasons or self.settings.streams),
            inexact_restarts=drops.inexact_restarts,
            inexact_reasons=self._inexact_reasons[:MAX_REASONS],
            dropped_rows=drops.dropped_rows,
            late_rewards=drops.late_rewards,
            expired_episodes=drops.expired_episodes,
            episode_metrics=episode_metrics(checkpoint.state.statistics.values()),
        )
