"""Episode returns, and the metrics that are made of them."""

import math
from collections.abc import Callable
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


def score(
    before: Scores,
    batch: Batch,
    tasks: int,
    fresh: bool = False,
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> tuple[Scores, dict[str, Any]]:
    """With `fresh`, `mean_return` is this batch's alone. `gather` brings the episodes of the learner's other ranks."""
    if batch._with_stale:  # an episode's return needs all its rows
        batch = Batch(batch._with_stale, batch._layouts)
    running, ends = dict(before.running), np.flatnonzero(batch["terminated"] | batch["truncated"])
    own = sum_forward(batch._rows, batch["reward"], 1.0, running)[ends], batch["t"][ends] + 1, batch["task"][ends]
    totals, steps, task_of = (
        [value for part in parts for value in part] for parts in zip(*gather([x.tolist() for x in own]), strict=True)
    )
    keep = len(totals) if fresh else max(WINDOW, len(totals))
    returns, lengths = (*before.returns, *totals)[::-1][:keep][::-1], (*before.lengths, *steps)[::-1][:keep][::-1]
    after = Scores(running, returns, lengths, before.episodes + len(totals))
    metrics: dict[str, Any] = {"mean_return": mean(returns), "mean_length": mean(lengths), "episodes": after.episodes}
    if tasks:
        values, played = np.array(totals), np.array(task_of)
        metrics["task_returns"] = [mean(values[played == task]) for task in range(tasks)]
    for key in batch._layouts.info_keys:
        metrics[f"info/{key}"] = mean(batch[key][~np.isnan(batch[key])])
    return after, metrics
