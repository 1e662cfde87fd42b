"""`rollmq.train` and `rollmq.iterate`, which join the training loop to its settings and to real processes."""

import atexit
import contextlib
import weakref
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rollmq._api import startup
from rollmq._config.training import resolve_training
from rollmq._monitor.metric_exporters import prometheus, tensorboard
from rollmq._monitor.trackers.destinations import check_trackers, stored_uri
from rollmq._monitor.trackers.tracking import trackers
from rollmq.brokers.control.redis_connection import redact
from rollmq.learner.storage.checkpoint import TrainingState
from rollmq.learner.training.loop import Iteration, Result, RunningFleet, TrainingRun
from rollmq.schemas.settings import TrainSettings


def train(env: Any = None, **settings: Any) -> Result:
    """Trains to the end. It takes the flags of `rollmq train` as keywords."""
    run = training_run(env, settings)
    for _ in run.iterations():
        pass
    return run.result()


def iterate(env: Any = None, **settings: Any) -> Generator[Iteration, None, None]:
    """Trains one iteration at a time. Leaving the loop saves the run and stops its processes."""
    iterations = training_run(env, settings).iterations()
    _unfinished.add(iterations)
    return iterations


def training_run(env: Any, keywords: dict[str, Any]) -> TrainingRun:
    resolved = resolve_training(env, keywords)
    settings = resolved.config.settings
    check_trackers(settings)
    stored_settings = resolved.stored_settings | {"mlflow": stored_uri(settings.mlflow)}
    start_fleet = partial(_start_fleet, resolved.env, settings)
    return TrainingRun(resolved.config, resolved.schedule, stored_settings, resolved.choose_folder, start_fleet)


@contextlib.contextmanager
def _start_fleet(
    env: Any, settings: TrainSettings, folder: Path, resumed: TrainingState | None
) -> Iterator[RunningFleet]:
    with contextlib.ExitStack() as stack:
        observers = []
        if (settings.wandb or settings.mlflow) and not settings.rank:  # first, so that no worker waits for their end
            observers.append(stack.enter_context(trackers(settings, folder, resumed is not None)))
        started = startup.StartedSampler(
            env, settings, make_policy=settings.policy, policy_args=settings.policy_args, resumed=resumed
        )
        sampler = stack.enter_context(started)
        atexit.unregister(_close_unfinished)
        atexit.register(_close_unfinished)  # after the sampler's own hook, so that it runs before it
        address = {"redis": redact(started.endpoint.url), "run": started.endpoint.run}
        if settings.keys:
            address["keys"] = str(Path(settings.keys).expanduser().absolute())
        if settings.prometheus and not settings.rank:
            status = sampler.collector.status
            exporter = prometheus(settings.prometheus, settings.insecure, settings.run, lambda: status.fleet)
            observers.append(stack.enter_context(exporter))
        if settings.tensorboard and not settings.rank:
            observers.append(stack.enter_context(tensorboard(folder, sampler.steps * settings.ranks)))
        yield RunningFleet(sampler, address, observers)


_unfinished: weakref.WeakSet = weakref.WeakSet()


def _close_unfinished() -> None:
    """A variable may keep a loop's generator alive until the interpreter is too far gone to save it."""
    for iterations in list(_unfinished):
        with contextlib.suppress(ValueError):  # it runs in another thread
            iterations.close()
