"""Playing whole episodes with the published policy, and summing them up."""

from typing import Any

import numpy as np

from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.training.episode_statistics import episode_metrics, finished_episodes, join_episodes, mean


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
    for key in sampler.spec.info_keys:
        values = np.concatenate([batch[key].ravel() for batch in batches.values()])
        summary[f"info/{key}"] = mean(values[~np.isnan(values)])
    return summary
