"""A training run from its settings to its summary."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import logging
import re
import shlex
import time
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollmq import _monitors
from rollmq._gathering import convert, gather, with_mode
from rollmq._rate import Rate
from rollmq._recipes import launched_ranks, recipe_for, with_preset
from rollmq._sampler import Sampler, check_env
from rollmq._settings import TrainSettings, flag
from rollmq._stored import CALLABLE, read_settings, refuse_changes, same_code, to_store
from rollmq._tasks import Curriculum, Tasks, read_record, resolve_tasks
from rollmq.brokers.connection import redact
from rollmq.learner.folder import RunFolder
from rollmq.learner.ledger import Tally
from rollmq.learner.trainer import Trainer, mean_return, weights_sha256
from rollmq.schemas.errors import EnvError, Error, UsageError
from rollmq.schemas.jsonable import as_tasks
from rollmq.schemas.runs import METRICS, SETTINGS, TASKS
from rollmq.workers.launch import env_source

log = logging.getLogger("rollmq")

KEPT_VERDICTS = 8


@dataclass(frozen=True)
class Result:
    steps: int
    iterations: int
    steps_per_second: float
    mean_return: float  # NaN until an episode has ended
    weights_sha256: str
    out: str
    bit_exact: bool  # false for a stream, and when an episode was cut because its env could not be replayed
    inexact_restarts: int
    inexact_reasons: tuple[str, ...]  # the first ten
    dropped_rows: int
    late_rewards: int
    expired_episodes: int  # of outside simulators


@dataclass(frozen=True)
class Iteration:
    metrics: dict[str, Any]  # this iteration's line of metrics.jsonl
    out: str
    _run: "Run" = dataclasses.field(repr=False)

    def set_tasks(self, tasks: Any) -> None:
        """Changes the tasks from the next iteration on."""
        self._run.set_tasks(as_tasks(tasks))


def train(env: Any = None, **settings: Any) -> Result:
    """Trains to the end. It takes the flags of `rollmq train` as keywords."""
    run = Run(env, settings)
    for _ in run.iterations():
        pass
    return run.result()


def iterate(env: Any = None, **settings: Any) -> Generator[Iteration, None, None]:
    """Trains one iteration at a time. Leaving the loop saves the run and stops its processes."""
    iterations = Run(env, settings).iterations()
    _unfinished.add(iterations)
    return iterations


_unfinished: weakref.WeakSet = weakref.WeakSet()


def _close_unfinished() -> None:
    """A variable may keep a loop's generator alive until the interpreter is too far gone to save it."""
    for iterations in list(_unfinished):
        with contextlib.suppress(ValueError):  # it runs in another thread
            iterations.close()


class Run:
    def __init__(self, env: Any, keywords: dict[str, Any]) -> None:
        given = gather(TrainSettings, keywords)
        if "tasks" in given:
            given["tasks"] = resolve_tasks(given["tasks"])
        if "steps" in given and "iterations" in given:
            raise UsageError("Give either --steps or --iterations.")
        if given.get("resume") and "out" not in given:
            raise UsageError("--resume needs --out, the folder of the run to continue.")
        if launched_ranks() > 1 and given.setdefault("ranks", launched_ranks()) > 1 and "out" not in given:
            raise UsageError("Several ranks need to agree on the run's folder. Name it with --out.")
        folder = Path(given.get("out", "")).expanduser()
        if rank := TrainSettings(ranks=given.get("ranks", 1)).rank:
            folder /= f"rank-{rank}"
        stored = read_settings(folder) if given.get("resume") and (folder / SETTINGS).exists() else None
        if stored:
            env, given = _with_stored(env, given, stored)
        else:
            given = with_mode(with_preset(env, given))
        if given.get("resume") and not stored:
            log.warning("%s holds no run yet, so this one starts from the beginning", folder)
        if not (env is None or isinstance(env, str)):
            env_source(env)  # which says what is wrong with it
        self._env, self.settings = env, TrainSettings(**given)
        check_env(env, self.settings)
        self.settings = dataclasses.replace(self.settings, env_args=self.settings.spec().env_args)
        self._recipe = recipe_for(self.settings)
        self._to_store = to_store(env, self.settings, self._recipe.settings)
        if stored:
            refuse_changes(stored, self._to_store)
        self._curriculum = Curriculum(self.settings.tasks, self.settings.seed)
        self.out = folder if "out" in given else None
        self._rate = Rate()
        self._request: tuple[str, int] | None = None  # of `rollmq tasks`, and its iteration, until it is answered
        self._verdicts: dict[str, dict[str, Any]] = {}
        self.saved = False
        self._saved_iteration = -1
        self.on_stop: Callable[[], None] = lambda: None

    @property
    def share_done(self) -> float:
        if self.settings.iterations:
            return self._trainer.checkpoint.state.iteration / self.settings.iterations
        return self._trainer.steps / self.settings.steps

    @property
    def resume_command(self) -> str:
        """With the settings that the folder does not keep."""
        words = ["torchrun", f"--nproc-per-node={self.settings.ranks}", "-m", "--"] * (self.settings.ranks > 1)
        words += ["rollmq", "train", "--resume", "--out", str(self.out)]
        for field in dataclasses.fields(TrainSettings):
            value = getattr(self.settings, field.name)
            if field.name not in (*self._to_store, "resume", "out") and value != field.default:
                words += [flag(field), redact(value) if field.name == "redis" else str(value)][
                    : 1 + (value is not True)
                ]
        return shlex.join(words)

    def iterations(self) -> Generator[Iteration, None, None]:
        settings = self.settings
        self.out = self.out or _new_folder(self._env, self._to_store["algo"])
        with contextlib.ExitStack() as stack:
            team = self._recipe.team
            self._folder = stack.enter_context(contextlib.closing(RunFolder(self.out, settings.resume)))
            stack.enter_context(team.joined(self._recipe.device, settings.wait + settings.step_timeout))
            checkpoint = self._folder.load(team.gather)
            state = checkpoint.state if checkpoint else None
            sampler = stack.enter_context(Sampler._open(self._env, settings, settings.policy, state))
            atexit.unregister(_close_unfinished)
            atexit.register(_close_unfinished)  # after the sampler's own hook, so that it runs before it
            self._collector, venue = sampler._collector, sampler._venue
            keys = {"keys": str(Path(settings.keys).expanduser().absolute())} if settings.keys else {}
            self._folder.announce({"redis": redact(venue.url), "run": venue.run} | keys)
            self._collector.extra_status |= {"iteration": state.iteration if state else 0, "ranks": team.size}
            self._watchers = []
            if settings.prometheus and not team.rank:
                serving = _monitors.prometheus(settings.prometheus, settings.insecure, settings.run, self._status)
                self._watchers.append(stack.enter_context(serving))
            with team.guarded():
                self._trainer = Trainer(sampler, self._recipe, checkpoint)
            if settings.tensorboard and not team.rank:
                self._watchers.append(stack.enter_context(_monitors.tensorboard(self.out, self._trainer.steps)))
            self._take_up_folder()
            try:
                with team.guarded():
                    yield from self._loop()
            except BaseException as error:
                self.on_stop()
                self._save_after(error)
                raise
            self.on_stop()
            self._save()
            tallies = team.gather(self._trainer.checkpoint.state.progress.border.tally)
            self._tally = functools.reduce(
                Tally.plus, [msgspec.convert(one, Tally, from_attributes=True) for one in tallies]
            )

    def _status(self) -> dict[str, Any]:
        return self._collector.status

    def _take_up_folder(self) -> None:
        folder, done = self._folder, self._trainer.checkpoint.state.iteration
        self._trainer.graphs()  # a policy that does not export fails here, before the folder holds a run
        folder.take_up(done, self._trainer.buffers)
        folder.write_settings(self._to_store)
        if (folder.path / TASKS).exists():
            self._curriculum.take_up(read_record(folder.path / TASKS), done)
        self._saved_iteration = done or -1
        if not done:
            self._save()
        elif self.share_done >= 1:
            log.warning("This run has already ended. Raise --steps or --iterations to train it further")

    def _loop(self) -> Generator[Iteration, None, None]:
        trainer, saved_at = self._trainer, time.monotonic()
        while self.share_done < 1:
            number = trainer.checkpoint.state.iteration + 1
            request = self._collector.new_tasks
            if request and self.settings.ranks == 1 and not self._request and request.request not in self._verdicts:
                self._request = request.request, number
                self.set_tasks(request.tasks)
            tasks = self._curriculum.tasks_for(number)
            try:
                checkpoint, metrics = trainer.iterate(tasks, self.share_done, number in self._curriculum.by_hand)
            except (EnvError, UsageError) as error:
                # An env may take a task and fail later. If the tasks were not the cause, it fails again without them.
                if not (changes := self._on_trial()):
                    raise
                self._keep_old_tasks(min(changes), error)
                continue
            if tasks and number not in self._curriculum.by_hand:
                self._folder.append(TASKS, {"iteration": number, "tasks": tasks})
            metrics["steps_per_second"] = self._rate.mark(metrics["steps"], trainer.steps)
            self._folder.append(METRICS, metrics)
            if self.settings.record:
                self._folder.record(number, trainer.batches, checkpoint.state.progress.last.tasks)
            trainer.checkpoint = checkpoint
            for watcher in self._watchers:
                watcher(metrics)
            if self._request and self._request[1] not in self._on_trial():
                self._answer({"iteration": self._request[1] + self.settings.lag * (self._request[1] > 1)})
            self._collector.extra_status |= {
                key: metrics[key] for key in ("iteration", "mean_return", "steps_per_second")
            }
            if any(self._recipe.team.gather(time.monotonic() - saved_at >= self.settings.checkpoint_seconds)):
                self._save()
                saved_at = time.monotonic()
            yield Iteration(metrics, str(self.out), self)

    def set_tasks(self, tasks: Tasks) -> None:
        number = self._trainer.checkpoint.state.iteration + 1
        self._folder.append(TASKS, {"iteration": number, "tasks": tasks, "by_hand": True})
        self._curriculum.by_hand[number] = tasks

    def _on_trial(self) -> list[int]:
        """The changes by hand that some env may yet reject. Ranks could not take one back together."""
        if self.settings.ranks > 1:
            return []
        number, lag = self._trainer.checkpoint.state.iteration + 1, self.settings.lag
        return [at for at in self._curriculum.by_hand if at == number or 1 < at < number <= at + lag]

    def _keep_old_tasks(self, since: int, error: Error) -> None:
        log.warning("The new tasks were rejected, and the run keeps its old ones. %s", error)
        number = self._trainer.checkpoint.state.iteration + 1
        for at in range(since, number + 1):
            self._folder.append(TASKS, {"iteration": at, "tasks": None})
            self._curriculum.by_hand.pop(at, None)
        if self._request and self._request[1] >= since:
            self._answer({"error": str(error)})
        self._trainer.withdraw_tasks(number - since)
        if since < number:  # a checkpoint since then has the rejected tasks
            self._save()

    def _answer(self, verdict: dict[str, Any]) -> None:
        assert self._request
        # Several are kept, because a sender repeats its request until it has seen the answer.
        self._verdicts = dict([*self._verdicts.items(), (self._request[0], verdict)][-KEPT_VERDICTS:])
        self._collector.extra_status |= {"tasks": self._verdicts}
        self._request = None

    def _save(self) -> None:
        iteration = self._trainer.checkpoint.state.iteration
        # Saving one border twice would push out the one before, which may be the last that another rank has.
        if self.settings.ranks == 1 or iteration != self._saved_iteration:
            self._folder.save(self._trainer.checkpoint, self._trainer.onnx_files(), self._trainer.buffers)
        self.saved, self._saved_iteration = True, iteration

    def _save_after(self, cause: BaseException) -> None:
        try:
            self._trainer.roll_back()
            self._folder.trim(METRICS, self._trainer.checkpoint.state.iteration)
            self._save()
        except Error:
            if not isinstance(cause, Error):
                raise

    def result(self) -> Result:
        checkpoint = self._trainer.checkpoint
        tally = self._tally
        return Result(
            self._trainer.steps,
            checkpoint.state.iteration,
            self._rate.value,
            mean_return(checkpoint.state),
            weights_sha256(checkpoint),
            str(self.out),
            not tally.inexact_restarts and not (self.settings.stream or self.settings.external),
            tally.inexact_restarts,
            tally.reasons,
            tally.dropped_rows,
            tally.late_rewards,
            tally.expired_episodes,
        )


def _with_stored(env: Any, given: dict[str, Any], stored: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    merged = convert(TrainSettings, {name: value for name, value in stored.items() if name != "env"}) | given
    if same_code(stored["algo"], merged["algo"]):
        merged["set"] = stored["set"] | {key.replace("-", "_"): value for key, value in given.get("set", {}).items()}
    else:
        merged["set"] = {}
    if "steps" in given:
        merged["iterations"] = None
    env = stored["env"] if env is None else env
    for name, value in (
        ("env", env),
        *((name, merged.get(name)) for name in ("algo", "policy", "tasks", "spaces_from")),
    ):
        if isinstance(value, str) and value == CALLABLE:
            raise UsageError(f"This run's {name} was a Python callable. Resume it from Python, and pass that again.")
    return env, merged


def _new_folder(env: Any, algo: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", env.rpartition(":")[2]) if isinstance(env, str) else "run"
    paths = (Path("runs") / f"{name}-{Path(algo).stem.strip('<>')}-{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
