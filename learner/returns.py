"""Returns and advantages: sums along trajectories. Arrays go in and arrays come out."""

import functools
from fractions import Fraction

import numpy as np

from rollmq.schemas.rows import Rows


def sum_backward(values: np.ndarray, decay: float | np.ndarray, last: np.ndarray) -> np.ndarray:
    """y[i] = values[i] + decay * y[i + 1], cut after each row that `last` marks. It doubles its reach each pass."""
    total, weight = values.astype(np.float64), np.where(last, 0.0, decay)
    reach = 1
    while reach < len(total) and weight.any():
        total[:-reach] += weight[:-reach] * total[reach:]
        weight[:-reach] = weight[:-reach] * weight[reach:]
        weight[-reach:] = 0
        reach *= 2
    return total


def vtrace(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    last: np.ndarray,
    *,
    weight: np.ndarray | float = 1.0,
    gamma: float,
    lam: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The critic's targets, and advantages that are still to be weighted. With weights of 1 those are GAE's.

    `weight` is each action's chance under the learner's policy over its chance under the worker's, cut at 1. Only
    termination stops the bootstrap; a time limit or a cut does not.
    """
    errors = reward + gamma * np.where(terminated, 0.0, next_value) - value
    corrections = sum_backward(weight * errors, gamma * lam * weight, last)
    return value + corrections, errors + gamma * lam * np.where(last, 0.0, np.roll(corrections, -1))


def n_step(
    reward: np.ndarray, terminated: np.ndarray, last: np.ndarray, gamma: float, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: the discounted rewards of up to n steps, the discount of what follows, and how many they were."""
    index = np.arange(len(reward))
    span = np.minimum(np.flatnonzero(last)[np.cumsum(last) - last] - index + 1, n)
    total, powers = np.zeros(len(reward)), _powers(gamma, n)
    for offset in range(span.max(initial=0)):
        total += np.where(offset < span, powers.item(offset) * np.roll(reward, -offset), 0.0)
    return total, np.where(terminated[index + span - 1], 0.0, powers[span]), span


@functools.lru_cache(8)
def _powers(base: float, highest: int) -> np.ndarray:
    """Rounded from exact fractions, because the last bit of `pow` differs from system to system."""
    return np.array([float(Fraction(base) ** exponent) for exponent in range(highest + 1)])


def running_returns(rows: Rows, decay: float, carried: dict[str, float]) -> np.ndarray:
    """y[i] = reward[i] + decay * y[i - 1] since the episode's start. `carried` holds y across batches."""
    columns, ends = rows.columns, rows.next_at
    if rows.after_flush:
        carried.clear()  # agents whose names never come again would stay for ever
    starts = np.concatenate([[0], ends[:-1] + 1])[: len(ends)].astype(np.intp)

    def keys(indices: np.ndarray) -> list[str]:
        agents = columns["agent"][indices].tolist() if "agent" in columns else [""] * len(indices)
        return [f"{slot}/{agent}" for slot, agent in zip(columns["slot"][indices].tolist(), agents, strict=True)]

    values, continued = columns["reward"].astype(np.float64), starts[columns["t"][starts] > 0]
    values[continued] += [decay * carried.pop(key, 0.0) for key in keys(continued)]
    first = np.zeros(len(rows), np.bool_)
    first[starts] = True
    total = sum_backward(values[::-1], decay, first[::-1])[::-1]
    unfinished = ends[~(columns["terminated"][ends] | columns["truncated"][ends])]
    carried.update(zip(keys(unfinished), total[unfinished].tolist(), strict=True))
    return total
