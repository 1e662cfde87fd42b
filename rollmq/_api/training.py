"""`rollmq.train` and `rollmq.iterate`, which join the training loop to its settings and to real processes."""

import atexit
import contextlib
import weakref
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rollmq._api import startup
from rollmq._api.evaluation import load_opponents
from rollmq._api.live_runs import runs_here
from rollmq._api.loading import Origin, policy_from
from rollmq._config.evaluation import sampling_beside
from rollmq._config.training import resolve_training
from rollmq._monitor.metric_exporters import prometheus, tensorboard
from rollmq._monitor.trackers.destinations import check_trackers, stored_uri
from rollmq._monitor.trackers.tracking import trackers
from rollmq.brokers.control.redis_url import redact
from rollmq.learner.storage.checkpoint import TrainingState
from rollmq.learner.storage.kept_policies import KeptPolicy
from rollmq.learner.training.evaluation import Evaluator
from rollmq.learner.training.iteration import Iteration
from rollmq.learner.training.loop import Result, RunningFleet, TrainingRun
from rollmq.schemas.errors import UsageError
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
    plan = resolve_training(env, keywords)
    settings = plan.config.settings
    check_trackers(settings)
    plan = replace(plan, stored_settings={**plan.stored_settings, "mlflow": stored_uri(settings.mlflow)})
    opponents = load_opponents(settings.eval_opponent) if settings.eval_every else None
    run = TrainingRun(plan, partial(_start_fleet, plan.env, settings, opponents), partial(_loaded, plan.env, settings))
    runs_here.add(run)
    return run


def _loaded(env: Any, settings: TrainSettings, kept: KeptPolicy) -> Any:
    if not all(kept.graphs.values()):
        raise UsageError("This policy does not export to ONNX. Use `rollmq.load_module(iteration.out)`.")
    origin = Origin(vars(settings), env, kept.checkpoint.state.progress.tasks or None)
    policies = {name: policy_from(graph, origin) for name, graph in kept.graphs.items() if graph}
    return policies if len(policies) > 1 else policies.popitem()[1]


@contextlib.contextmanager
def _start_fleet(
    env: Any, settings: TrainSettings, opponents: list[Any] | None, folder: Path, resumed: TrainingState | None
) -> Iterator[RunningFleet]:
    with contextlib.ExitStack() as stack:
        observers = []
        if (settings.wandb or settings.mlflow) and not settings.rank:  # first, so that no worker waits for their end
            observers.append(stack.enter_context(trackers(settings, folder, resumed is not None)))
        started = startup.StartedSampler(
            env,
            settings,
            make_policy=settings.policy,
            policy_args=settings.policy_args,
            resumed=resumed,
            folder=folder,
            evaluation=sampling_beside(settings) if settings.eval_every and not settings.rank else None,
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
        beside = started.evaluation_sampler
        yield RunningFleet(sampler, address, observers, Evaluator(beside, settings, opponents) if beside else None)


_unfinished: weakref.WeakSet = weakref.WeakSet()


def _close_unfinished() -> None:
    """A variable may keep a loop's generator alive until the interpreter is too far gone to save it."""
    for iterations in list(_unfinished):
        with contextlib.suppress(ValueError):  # it runs in another thread
            iterations.close()
