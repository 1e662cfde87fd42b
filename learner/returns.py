"""Sums along trajectories, for batches of any shape."""

import numpy as np

from rollmq.schemas.rows import Rows


def sum_backward(values: np.ndarray, decay: float, last: np.ndarray) -> np.ndarray:
    """y[i] = values[i] + decay * y[i + 1], cut after each row that `last` marks. It doubles its reach each pass."""
    total, weight = values.astype(np.float64), np.where(last, 0.0, decay)
    reach = 1
    while reach < len(total) and weight.any():
        total[:-reach] += weight[:-reach] * total[reach:]
        weight[:-reach] = weight[:-reach] * weight[reach:]
        weight[-reach:] = 0
        reach *= 2
    return total


def last_rows(rows: Rows) -> np.ndarray:
    """Marks the rows at which a trajectory ends or is cut."""
    last = np.zeros(len(rows), np.bool_)
    last[rows.next_at] = True
    return last


def advantages(
    reward: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    terminated: np.ndarray,
    last: np.ndarray,
    *,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """Generalised advantage estimates. Only termination stops the bootstrap; a time limit or a cut does not."""
    errors = reward + gamma * np.where(terminated, 0.0, next_value) - value
    return sum_backward(errors, gamma * lam, last)


def sum_forward(rows: Rows, values: np.ndarray, decay: float, carried: dict[str, float]) -> np.ndarray:
    """y[i] = values[i] + decay * y[i - 1] since the episode's start. `carried` holds y across batches."""
    columns, ends = rows.columns, rows.next_at
    starts = np.concatenate([[0], ends[:-1] + 1])[: len(ends)].astype(np.intp)

    def keys(picks: np.ndarray) -> list[str]:
        agents = columns["agent"][picks].tolist() if "agent" in columns else [""] * len(picks)
        return [f"{slot}/{agent}" for slot, agent in zip(columns["slot"][picks].tolist(), agents, strict=True)]

    values, continued = values.astype(np.float64), starts[columns["t"][starts] > 0]
    values[continued] += [decay * carried.pop(key, 0.0) for key in keys(continued)]
    first = np.zeros(len(rows), np.bool_)
    first[starts] = True
    total = sum_backward(values[::-1], decay, first[::-1])[::-1]
    unfinished = ends[~(columns["terminated"][ends] | columns["truncated"][ends])]
    carried.update(zip(keys(unfinished), total[unfinished].tolist(), strict=True))
    return total
