"""The episodes that end in a batch, and the metrics made of them. Training, `sample` and `eval` all use this."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollmq.learner.returns import running_returns
from rollmq.schemas.batch import Batch, layouts_of, rows_of, with_stale_rows

WINDOW = 100


class Episodes(NamedTuple):
    """An entry for each episode. With several agents, an episode is one agent's."""

    returns: list[float]
    lengths: list[int]
    tasks: list[int]

    def task_returns(self, tasks: int) -> list[float]:
        returns, played = np.array(self.returns), np.array(self.tasks)
        return [mean(returns[played == task]) for task in range(tasks)]


def finished_episodes(batch: Batch, running: dict[str, float]) -> Episodes:
    """Those that end in this batch. `running` has the returns so far of the others, and is updated."""
    batch = with_stale_rows(batch)  # an episode's return needs all its rows
    ended = batch["terminated"] | batch["truncated"]
    ended[list(rows_of(batch).broken_off)] = False  # the summary counts those as inexact restarts
    ends = np.flatnonzero(ended)
    returns = running_returns(rows_of(batch), 1.0, running)
    return Episodes(returns[ends].tolist(), (batch["t"][ends] + 1).tolist(), batch["task"][ends].tolist())


def join_episodes(parts: Iterable[Sequence[list]]) -> Episodes:
    returns, lengths, tasks = (list(itertools.chain(*column)) for column in zip(*parts, strict=True))
    return Episodes(returns, lengths, tasks)


class EpisodeStatistics(msgspec.Struct, frozen=True):
    """One policy's, as a checkpoint keeps them."""

    running: dict[str, float] = {}
    returns: tuple[float, ...] = ()  # of the last WINDOW episodes, or of the last batch's if those are more
    lengths: tuple[int, ...] = ()
    episodes: int = 0


def update_statistics(
    before: EpisodeStatistics,
    batch: Batch,
    tasks: int = 0,
    only_this_batch: bool = False,
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> tuple[EpisodeStatistics, dict[str, Any]]:
    """The statistics after a batch, and its metrics. `gather` brings the episodes of the learner's other ranks."""
    running = dict(before.running)
    new = join_episodes(gather(finished_episodes(batch, running)))
    kept = len(new.returns) if only_this_batch else max(WINDOW, len(new.returns))
    returns, lengths = _last(kept, (*before.returns, *new.returns)), _last(kept, (*before.lengths, *new.lengths))
    after = EpisodeStatistics(running, returns, lengths, before.episodes + len(new.returns))
    metrics: dict[str, Any] = {"mean_return": mean(returns), "mean_length": mean(lengths), "episodes": after.episodes}
    if tasks:
        metrics["task_returns"] = new.task_returns(tasks)
    for key in layouts_of(batch).info_keys:
        values = with_stale_rows(batch)[key]
        metrics[f"info/{key}"] = mean(values[~np.isnan(values)])
    return after, metrics


def mean_return(statistics: Iterable[EpisodeStatistics]) -> float:
    """Over the recent episodes of all policies."""
    return mean([value for one in statistics for value in one.returns])


def mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def _last(count: int, values: tuple) -> tuple:
    return values[max(len(values) - count, 0) :]
