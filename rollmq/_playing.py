"""Running envs without training: `rollmq sample` and `rollmq eval`."""

import contextlib
import dataclasses
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rollmq
from rollmq._gathering import convert, gather, with_mode
from rollmq._loading import load, load_all
from rollmq._rate import Rate
from rollmq._sampler import Sampler
from rollmq._settings import EvalSettings, SampleSettings, Sampling
from rollmq._stored import CALLABLE, lacks_onnx, read_settings, same_code
from rollmq._tasks import Curriculum, Tasks, read_record, resolve_tasks
from rollmq.learner.returns import sum_forward
from rollmq.learner.scores import Scores, mean, score
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.messages import CREDIT_BYTES
from rollmq.schemas.rows import Layouts
from rollmq.schemas.runs import METRICS, SETTINGS, TASKS

ORDERS_AHEAD = 8
FILE_SECONDS = 5.0  # the most that a kill costs a recording
_OF_THE_ENV = ("env_args", "max_episode_steps", "envs_per_instance", "env_concurrency", "no_replay", "step_timeout")


class _Saved:
    """A run's policies: its ONNX files, or for workers that run torch the modules in its checkpoint."""

    def __init__(self, path: Path, settings: Sampling) -> None:
        if lacks_onnx(path):
            settings = dataclasses.replace(settings, worker_device=settings.worker_device or "cpu")
        self._settings = settings
        self._restored = _restore(path, "--worker-device") if settings.worker_device else None
        self._loaded = None if self._restored else load_all(str(path))

    def sampler(self, env: Any) -> Sampler:
        return Sampler._open(env, self._settings, self._restored and self._restored.settings.policy)

    def policies(self, sampler: Sampler) -> Any:
        return self._restored.policies(sampler) if self._restored else self._loaded


def _restore(folder: Path, need: str) -> Any:
    return rollmq._import("_restoring").Restored(folder, need)


def _batches(collected: Any) -> dict[str, Batch]:
    return collected if isinstance(collected, dict) else {"": collected}


def sample(env: str | None, keywords: dict[str, Any], show: Callable[[float, dict[str, Any]], None]) -> dict[str, Any]:
    settings = SampleSettings(**with_mode(gather(SampleSettings, keywords)))
    curriculum = Curriculum(resolve_tasks(settings.tasks), settings.seed)
    saved = _Saved(Path(settings.policy).expanduser(), settings) if settings.policy else None
    size, rate = settings.steps_per_batch, Rate()
    streams = settings.stream or settings.external
    scores: dict[str, Scores] = {}
    with _recording(settings.out) as record, saved.sampler(env) if saved else Sampler._open(env, settings) as sampler:
        if saved:
            sampler.publish(saved.policies(sampler))
        row_bytes = sum(Layouts(spaces).obs.nbytes for spaces in sampler._spaces.policies.values())
        # The policy never changes here, so orders given ahead yield the same bytes, and no worker waits.
        most_ahead = min(ORDERS_AHEAD, CREDIT_BYTES // (size * row_bytes)) * (curriculum.steady and not streams)
        iteration = steps = 0
        while steps < settings.steps:
            iteration += 1
            if tasks := curriculum.tasks_for(iteration):
                sampler.publish(tasks=tasks)
            ahead = min(most_ahead, (settings.steps - steps - 1) // size)
            batches, steps = _batches(sampler._collect(sampler._quota(size), ahead=ahead)), sampler._steps
            record(iteration, batches, sampler._progress.last.tasks)
            for name, batch in batches.items():
                scores[name], _ = score(scores.get(name, Scores()), batch, 0)
            summary = {"steps": steps, "steps_per_second": rate.mark(steps, 0)}
            summary["mean_return"] = mean([value for one in scores.values() for value in one.returns])
            show(steps / settings.steps, summary)
        tally = sampler._progress.border.tally
    exact = not tally.inexact_restarts and not streams
    return summary | {"bit_exact": exact, "inexact_reasons": tally.reasons, "dropped_rows": tally.dropped_rows}


@contextlib.contextmanager
def _recording(out: str | None) -> Iterator[Callable[..., None]]:
    if out is None:
        yield lambda *_: None
        return
    from rollmq.learner import recording  # Parquet is slow to import

    folder = Path(out).expanduser()
    if folder.is_file() or any(folder.glob("**/*.parquet")) or (folder / SETTINGS).exists():
        raise UsageError(f"{folder} is a file, or already holds a recording or a run. Choose another --out.")
    recorder, written = recording.Recorder(folder), time.monotonic()

    def writing(action: Callable[..., Any], *arguments: Any) -> None:
        try:
            action(*arguments)
        except OSError as error:
            raise Error(f"Cannot write to {folder}: {error.strerror}. Make room, or choose another --out.") from None

    def record(iteration: int, *batch: Any) -> None:
        nonlocal written
        writing(recorder.add, iteration, *batch)
        if time.monotonic() - written >= FILE_SECONDS:
            writing(recorder.flush, iteration)
            written = time.monotonic()

    writing(lambda: folder.mkdir(parents=True, exist_ok=True))
    try:
        yield record
    finally:
        writing(recorder.flush, sys.maxsize)


def evaluate(folder: Path, env: str | None, keywords: dict[str, Any]) -> dict[str, Any]:
    stored, given = read_settings(folder), gather(EvalSettings, keywords)
    if isinstance(model := stored.get("spaces_from"), str) and not model.lower().endswith(".json"):
        stored["env"] = model
    if env is None and stored["env"] in (CALLABLE, None):
        raise UsageError(f"The run does not know its env's name. Add it: rollmq eval {folder} path/to/file.py:factory")
    same_env = env is None or stored["env"] in (CALLABLE, None) or same_code(stored["env"], env)
    inherited = convert(EvalSettings, {name: stored[name] for name in (*(_OF_THE_ENV * same_env), "agent_policies")})
    settings = EvalSettings(
        **inherited | given | {"env_args": inherited.get("env_args", {}) | given.get("env_args", {})}
    )
    if "envs" not in given:
        size = settings.envs_per_instance
        settings = dataclasses.replace(settings, envs=max(min(stored["envs"], settings.episodes) // size, 1) * size)
    curriculum = Curriculum(resolve_tasks(settings.tasks), settings.seed)
    tasks = curriculum.tasks_for(max(curriculum.planned, default=1)) or (_last_tasks(folder) if same_env else None)
    if tasks and "episodes" not in given:  # so that each task is played equally often
        settings = dataclasses.replace(settings, episodes=-(-settings.episodes // len(tasks)) * len(tasks))
    if tasks and settings.episodes < len(tasks):
        raise UsageError(f"There are {len(tasks)} tasks, so some would not be played. Raise --episodes.")
    if settings.adapt_steps and not tasks:
        raise UsageError("--adapt-steps needs --tasks to adapt to.")
    if settings.video:
        settings = dataclasses.replace(settings, video=_video_file(settings))
    saved = _Saved(folder, settings)
    opponents = settings.opponent and [None if settings.opponent == "random" else load(settings.opponent)]
    with saved.sampler(env or stored["env"]) as sampler:
        sampler.publish(saved.policies(sampler), tasks, opponents=opponents or None)
        summary = {}
        if tasks and settings.adapt_steps:
            summary["return_before_adaptation"] = _play(sampler, settings, tasks)["mean_return"]
            _restore(folder, "--adapt-steps").adapt(sampler, len(tasks), settings.adapt_steps)
        return _play(sampler, settings, tasks) | summary


def _video_file(settings: EvalSettings) -> str:
    path = Path(settings.video or "").expanduser().absolute()
    if path.suffix.lower() not in (".mp4", ".gif") or path.is_dir():
        raise UsageError(f"--video takes a file that ends in .mp4 or .gif, not {settings.video}.")
    if settings.redis:
        raise UsageError("--video films an env on this machine. Leave out --redis.")
    rollmq._need("imageio_ffmpeg")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --video.") from None
    return str(path)


def _last_tasks(folder: Path) -> Tasks | None:
    """Of the last iteration that ended: a later change may be one that the env would reject."""
    if not (folder / TASKS).exists():
        return None
    done = (folder / METRICS).read_bytes().count(b"\n") if (folder / METRICS).exists() else math.inf
    return next((c["tasks"] for c in reversed(read_record(folder / TASKS)) if c["iteration"] <= done), None)


def _play(sampler: Sampler, settings: EvalSettings, tasks: Tasks | None) -> dict[str, Any]:
    batches = _batches(sampler.collect(episodes=settings.episodes, deterministic=not settings.stochastic))
    each, task_of, lengths = {}, [], []
    for name, batch in batches.items():
        ends = batch["terminated"] | batch["truncated"]
        each[name] = sum_forward(batch._rows, batch["reward"], 1.0, {})[ends]
        task_of.append(batch["task"][ends])
        lengths.append(batch["t"][ends] + 1)
    returns = np.concatenate(list(each.values()))
    summary = {"episodes": settings.episodes, "mean_return": mean(returns), "std_return": float(returns.std())}
    summary["mean_length"] = mean(np.concatenate(lengths))
    if settings.opponent:
        summary |= {"won": mean(returns > 0), "lost": mean(returns < 0)}
    extra: dict[str, Any] = {"policy_returns": {name: mean(one) for name, one in each.items()}} if len(each) > 1 else {}
    if tasks:
        extra["task_returns"] = [mean(returns[np.concatenate(task_of) == task]) for task in range(len(tasks))]
    return summary | extra
