"""Playing whole episodes with the published policy, and summing them up."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.storage.tasks_file import Tasks
from rollmq.learner.training.episode_statistics import (
    episode_metrics,
    finished_episodes,
    info_metrics,
    join_episodes,
    mean,
)
from rollmq.schemas.errors import EnvError, Timeout, UsageError
from rollmq.schemas.settings import DEFAULT_EVAL_EPISODES, TrainSettings

log = logging.getLogger("rollmq")

PREFIX = "eval/"  # of an evaluation's metrics in training


def evaluate_policy(sampler: BatchSampler, episodes: int, deterministic: bool, has_opponent: bool) -> dict[str, Any]:
    batches = sampler.collect(sampler.request(episodes=episodes, deterministic=deterministic))
    by_policy = {name: finished_episodes(batch, running={}) for name, batch in batches.items()}
    played = join_episodes(by_policy.values())
    returns = np.array(played.returns)
    summary: dict[str, Any] = {
        "episodes": episodes,
        "mean_return": mean(returns),
        "std_return": float(returns.std()),
        "mean_length": mean(played.lengths),
    }
    summary |= episode_metrics(by_policy.values())
    if has_opponent:
        summary |= {"won": mean(returns > 0), "lost": mean(returns < 0)}
    if len(by_policy) > 1:
        summary["policy_returns"] = {name: mean(own.returns) for name, own in by_policy.items()}
    if tasks := len(sampler.progress.tasks):
        summary["task_returns"] = played.task_returns(tasks)
    return summary | info_metrics(list(batches.values()))


def episodes_for(asked: int | None, tasks: Tasks | None) -> int:
    """By default, each task is played equally often."""
    count = len(tasks or ()) or 1
    return asked or math.ceil(DEFAULT_EVAL_EPISODES / count) * count


class Evaluator:
    """Evaluates during training, with a sampler of its own. Each time, its envs start from the same seeds."""

    def __init__(self, sampler: BatchSampler, settings: TrainSettings, opponents: list[Any] | None) -> None:
        self._sampler, self._settings, self._opponents = sampler, settings, opponents
        self._start, self._has_tried_envs = sampler.progress, False

    def try_envs(self, training_tasks: Tasks) -> None:
        """Has each env built and stepped once, so that a run which cannot have them fails at its start."""
        if self._has_tried_envs:
            return
        sampler, slots = self._sampler, self._sampler.spec.slots
        needs = f"Evaluation has {slots} envs of its own, beside the {self._settings.envs} that train"
        log.info("%s", needs)
        try:
            self._publish(None, (self._settings.eval_tasks or training_tasks)[:slots])
            sampler.collect(sampler.request(steps=slots))
        except (EnvError, Timeout) as error:
            advice = "If there cannot be so many, lower --eval-envs or --envs, or use --keep-every and evaluate later"
            error.args = (f"{needs}. {advice}. {error}",)
            raise
        self._has_tried_envs = True

    def score(self, policies: Mapping[str, Any], training_tasks: Tasks) -> dict[str, Any]:
        """The summary of `rollmq eval`, as metrics."""
        tasks = self._settings.eval_tasks or training_tasks
        episodes = max(episodes_for(self._settings.eval_episodes, tasks), len(tasks))
        self._publish(policies, tasks)
        try:
            summary = evaluate_policy(self._sampler, episodes, True, has_opponent=bool(self._opponents))
        except EnvError as error:
            error.args = (f"In evaluation: {error}",)
            raise
        return {PREFIX + name: value for name, value in summary.items()}

    def _publish(self, policies: Mapping[str, Any] | None, tasks: Tasks) -> None:
        if self._opponents and (self._sampler.spec.agent_policies or not self._sampler.spaces.multi_agent):
            raise UsageError("--eval-opponent needs a PettingZoo env whose agents share one policy.")
        self._sampler.rewind(self._start)
        self._sampler.publish(policies, tasks or None, opponents=self._opponents)


def in_words(metrics: Mapping[str, Any]) -> str:
    """An evaluation's chief metrics."""
    shown = [name for name in ("mean_return", "success_rate", "won", "lost") if PREFIX + name in metrics]
    return ", ".join(f"{name.replace('_', ' ')} {metrics[PREFIX + name]:.4g}" for name in shown)
