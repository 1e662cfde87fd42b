"""The episodes that end in a batch, and the metrics made of them. Training, `sample` and `eval` all use this."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollmq.learner.returns import running_returns
from rollmq.schemas.batch import Batch, layouts_of, rows_of, with_stale_rows
from rollmq.schemas.rows import Rows
from rollmq.schemas.wire.episode_values import EPISODE_VALUES, SUCCESS, UNREPORTED, EpisodeKey
from rollmq.schemas.wire.orders import SLOT_BLOCK

WINDOW = 100
_STEPS = "steps of "  # begins the keys of `running` that count an episode's rows

# Of the episodes under way: the sum of a key's values, the number of those values, and the number of steps looked at.
RunningSums = tuple[dict[str, float], dict[str, float], dict[str, float]]


class InfoStatistics(msgspec.Struct, frozen=True):
    """What one key of `info` has said about episodes."""

    values: tuple[float, ...] = ()  # of those that count
    seen: bool = False  # until the env has given the key, its absence means nothing


class Episodes(NamedTuple):
    """An entry for each episode. With several agents, an episode is one agent's."""

    returns: list[float]
    lengths: list[int]
    tasks: list[int]
    info: dict[str, InfoStatistics]  # of `is_success`, and of each KEY:REDUCTION

    def task_returns(self, tasks: int) -> list[float]:
        by_task: list[list[float]] = [[] for _ in range(tasks)]
        for value, task in zip(self.returns, self.tasks, strict=True):
            if 0 <= task < tasks:
                by_task[task].append(value)
        return list(map(mean, by_task))


def finished_episodes(
    batch: Batch, running: dict[str, float], running_sums: Mapping[str, RunningSums] | None = None
) -> Episodes:
    """Those that end in this batch. `running` has the returns so far of the others. It and the sums are updated."""
    batch = with_stale_rows(batch)  # an episode's return needs all its rows
    ends = _whole_episodes(rows_of(batch), running)
    returns = running_returns(rows_of(batch), 1.0, running)
    info = _info_of_episodes(batch, ends, running_sums or {})
    return Episodes(returns[ends].tolist(), (batch["t"][ends] + 1).tolist(), batch["task"][ends].tolist(), info)


def _whole_episodes(rows: Rows, running: dict[str, float]) -> np.ndarray:
    """The ends of those whose rows have all come to one slot. A client's may move to another gateway, or overflow."""
    ends, slots = rows.episode_ends, rows.columns["slot"]
    if not len(rows) or slots.max() < SLOT_BLOCK:
        return ends
    counted = {key.removeprefix(_STEPS): running.pop(key) for key in list(running) if key.startswith(_STEPS)}
    steps = running_returns(replace(rows, columns=rows.columns | {"reward": np.ones(len(rows))}), 1.0, counted)
    running |= {_STEPS + key: count for key, count in counted.items()}
    return ends[(slots[ends] < SLOT_BLOCK) | (steps[ends] == rows.columns["t"][ends] + 1)]


def _info_of_episodes(
    batch: Batch, ends: np.ndarray, running_sums: Mapping[str, RunningSums]
) -> dict[str, InfoStatistics]:
    rows, keys = rows_of(batch), layouts_of(batch).episode_keys
    if (column := rows.columns.get(EPISODE_VALUES)) is None:
        column = np.broadcast_to(np.nan, (len(rows), 1 + len(keys)))
    successes = column[ends, 0]
    # Many envs give `is_success` only when it is true.
    counted = np.where(np.isnan(successes), 0.0, successes)
    result = {SUCCESS: InfoStatistics(tuple(counted[counted >= 0].tolist()), bool((successes >= 0).any()))}
    for place, key in enumerate(keys, 1):
        values = column[:, place]
        if key.reduction == "last":
            reduced = values[ends]
        else:
            total, given = _sum_over_episodes(rows, values, ends, running_sums.get(str(key), ({}, {}, {})))
            reduced = total if key.reduction == "sum" else total / np.where(given > 0, given, np.nan)
        reduced = reduced[~np.isnan(reduced) & (successes != UNREPORTED)]
        result[str(key)] = InfoStatistics(tuple(reduced.tolist()), not np.isnan(values).all())
    return result


def _sum_over_episodes(
    rows: Rows, values: np.ndarray, ends: np.ndarray, running: RunningSums
) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's sum and number of values. The sum is NaN if the key was named only after the episode began."""
    present = ~np.isnan(values)
    total, given, steps = (
        running_returns(replace(rows, columns=rows.columns | {"reward": terms}), 1.0, carried)[ends]
        for terms, carried in zip((np.where(present, values, 0.0), present, np.ones(len(rows))), running, strict=True)
    )
    return np.where(steps == rows.columns["t"][ends] + 1, total, np.nan), given


def join_episodes(parts: Iterable[Sequence[Any]]) -> Episodes:
    """The parts may have come from other ranks, as plain data."""
    *columns, infos = zip(*parts, strict=True)
    returns, lengths, tasks = (list(itertools.chain(*column)) for column in columns)
    infos = msgspec.convert(infos, tuple[dict[str, InfoStatistics], ...])
    return Episodes(returns, lengths, tasks, {name: _joined([one[name] for one in infos]) for name in infos[0]})


def _joined(parts: Sequence[InfoStatistics]) -> InfoStatistics:
    return InfoStatistics(sum((part.values for part in parts), ()), any(part.seen for part in parts))


class EpisodeStatistics(msgspec.Struct, frozen=True):
    """One policy's, as a checkpoint keeps them."""

    running: dict[str, float] = {}
    returns: tuple[float, ...] = ()  # of the last WINDOW episodes, or of the last batch's if those are more
    lengths: tuple[int, ...] = ()
    episodes: int = 0
    info: dict[str, InfoStatistics] = {}  # each has a window of its own, as some episodes may not count
    running_sums: dict[str, RunningSums] = {}


def update_statistics(
    before: EpisodeStatistics,
    batch: Batch,
    tasks: int = 0,
    only_this_batch: bool = False,
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> tuple[EpisodeStatistics, dict[str, Any]]:
    """The statistics after a batch, and its metrics. `gather` brings the episodes of the learner's other ranks."""
    running = dict(before.running)
    summed = [str(key) for key in layouts_of(batch).episode_keys if key.reduction != "last"]
    sums: dict[str, Any] = {name: tuple(map(dict, before.running_sums.get(name, ({}, {}, {})))) for name in summed}
    new = join_episodes(gather(finished_episodes(batch, running, sums)))

    def recent(old: tuple, added: Sequence) -> tuple:
        return _last(len(added) if only_this_batch else max(WINDOW, len(added)), (*old, *added))

    returns, lengths, info = recent(before.returns, new.returns), recent(before.lengths, new.lengths), {}
    for name, added in new.info.items():
        old = before.info.get(name, InfoStatistics())
        info[name] = InfoStatistics(recent(old.values, added.values), old.seen or added.seen)
    after = EpisodeStatistics(running, returns, lengths, before.episodes + len(new.returns), info, sums)
    metrics: dict[str, Any] = {"mean_return": mean(returns), "mean_length": mean(lengths), "episodes": after.episodes}
    metrics |= episode_metrics([after])
    if tasks:
        metrics["task_returns"] = new.task_returns(tasks)
    return after, metrics | info_metrics([batch])


def info_metrics(batches: Sequence[Batch]) -> dict[str, float]:
    """Each `info/KEY`, which is the mean over the steps that have the key."""
    metrics = {}
    for key in layouts_of(batches[0]).info_keys:
        values = np.concatenate([with_stale_rows(batch)[key].ravel() for batch in batches])
        metrics[f"info/{key}"] = mean(values[~np.isnan(values)])
    return metrics


def episode_metrics(policies: Iterable[EpisodeStatistics | Episodes]) -> dict[str, float]:
    """`success_rate` if the env reports it, and each `episode/KEY`, over the policies that have seen the key."""
    by_name: dict[str, list[InfoStatistics]] = {}
    for policy in policies:
        for name, own in policy.info.items():
            by_name.setdefault(name, []).extend([own] if own.seen else [])
    return {
        "success_rate" if name == SUCCESS else EpisodeKey(*name.rsplit(":", 1)).metric: mean(_joined(parts).values)
        for name, parts in by_name.items()
        if parts or name != SUCCESS
    }


def mean_return(statistics: Iterable[EpisodeStatistics]) -> float:
    """Over the recent episodes of all policies."""
    return mean([value for one in statistics for value in one.returns])


def mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else math.nan


def _last(count: int, values: tuple) -> tuple:
    return values[max(len(values) - count, 0) :]
