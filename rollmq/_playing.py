"""Running envs without training: `rollmq sample` and `rollmq eval`."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rollmq
from rollmq._loading import load, load_all
from rollmq._rate import Rate
from rollmq._sampler import Sampler
from rollmq._settings import EvalSettings, SampleSettings, convert, gather
from rollmq._stored import CALLABLE, read_settings, same_code
from rollmq._tasks import Curriculum, Tasks, read_record, resolve_tasks
from rollmq.learner.returns import sum_forward
from rollmq.learner.scores import Scores, mean, score
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError
from rollmq.schemas.messages import CREDIT_BYTES
from rollmq.schemas.rows import Layouts
from rollmq.schemas.runs import METRICS, TASKS

ORDERS_AHEAD = 8
_OF_THE_ENV = ("env_args", "max_episode_steps", "envs_per_instance", "env_concurrency", "no_replay", "step_timeout")


def _batches(collected: Any) -> dict[str, Batch]:
    return collected if isinstance(collected, dict) else {"": collected}


def sample(env: str, keywords: dict[str, Any], show: Callable[[float, dict[str, Any]], None]) -> dict[str, Any]:
    settings = SampleSettings(**gather(SampleSettings, keywords))
    curriculum = Curriculum(resolve_tasks(settings.tasks), settings.seed)
    policy = load_all(settings.policy) if settings.policy else None
    size, rate = settings.envs * settings.horizon, Rate()
    scores: dict[str, Scores] = {}
    count = -(-settings.steps // size)
    with Sampler._open(env, settings) as sampler:
        if policy:
            sampler.publish(policy)
        row_bytes = sum(Layouts(spaces).obs.nbytes for spaces in sampler._spaces.policies.values())
        most_ahead = min(ORDERS_AHEAD, CREDIT_BYTES // (size * row_bytes))
        for iteration in range(1, count + 1):
            if tasks := curriculum.tasks_for(iteration):
                sampler.publish(tasks=tasks)
            # The policy never changes here, so orders given ahead yield the same bytes, and no worker waits.
            ahead = min(most_ahead, count - iteration) if curriculum.steady else 0
            for name, batch in _batches(sampler._collect(sampler._order(size, None, False), ahead=ahead)).items():
                scores[name], _ = score(scores.get(name, Scores()), batch, 0)
            summary = {"steps": iteration * size, "steps_per_second": rate.mark(iteration * size, 0)}
            summary["mean_return"] = mean([value for one in scores.values() for value in one.returns])
            show(iteration / count, summary)
        tally = sampler._progress.border.tally
    return summary | {"bit_exact": not tally.inexact_restarts, "inexact_reasons": tally.reasons}


def evaluate(folder: Path, env: str | None, keywords: dict[str, Any]) -> dict[str, Any]:
    stored, given = read_settings(folder), gather(EvalSettings, keywords)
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
    if settings.adapt_steps and not tasks:
        raise UsageError("--adapt-steps needs --tasks to adapt to.")
    policy = load_all(str(folder))
    opponents = settings.opponent and [None if settings.opponent == "random" else load(settings.opponent)]
    with Sampler._open(env or stored["env"], settings) as sampler:
        sampler.publish(policy, tasks, opponents=opponents or None)
        summary = {}
        if tasks and settings.adapt_steps:
            summary["return_before_adaptation"] = _play(sampler, settings, tasks)["mean_return"]
            rollmq._import("_adapting").adapt(sampler, folder, stored, len(tasks), settings.adapt_steps)
        return _play(sampler, settings, tasks) | summary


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
