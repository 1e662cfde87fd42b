"""Episode returns, and the metrics that are made of them."""

import math
from typing import Any

import msgspec
import numpy as np

from rollmq.learner.returns import sum_forward
from rollmq.schemas.batch import Batch

WINDOW = 100


class Scores(msgspec.Struct, frozen=True):
    """One policy's. With several agents, an episode is one agent's."""

    running: dict[str, float] = {}
    returns: tuple[float, ...] = ()  # of the last WINDOW episodes, or of the last batch's if those are more
    lengths: tuple[int, ...] = ()
    episodes: int = 0


def mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def score(before: Scores, batch: Batch, tasks: int, fresh: bool = False) -> tuple[Scores, dict[str, Any]]:
    """With `fresh`, `mean_return` is this batch's alone."""
    if batch._with_stale:  # an episode's return needs all its rows
        batch = Batch(batch._with_stale, batch._layouts)
    rows, running = batch._rows, dict(before.running)
    ends = np.flatnonzero(batch["terminated"] | batch["truncated"])
    totals = sum_forward(rows, batch["reward"], 1.0, running)[ends]
    keep = len(ends) if fresh else max(WINDOW, len(ends))
    returns = (*before.returns, *totals.tolist())[::-1][:keep][::-1]
    lengths = (*before.lengths, *(batch["t"][ends] + 1).tolist())[::-1][:keep][::-1]
    after = Scores(running, returns, lengths, before.episodes + len(ends))
    metrics: dict[str, Any] = {"mean_return": mean(returns), "mean_length": mean(lengths), "episodes": after.episodes}
    if tasks:
        metrics["task_returns"] = [mean(totals[batch["task"][ends] == task]) for task in range(tasks)]
    for key in batch._layouts.info_keys:
        metrics[f"info/{key}"] = mean(batch[key][~np.isnan(batch[key])])
    return after, metrics
