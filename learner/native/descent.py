"""Steps of gradient descent on an agent's weights. A large minibatch is split into parts, which threads may share."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from rollmq.learner.algorithms.common.interface import ADAM_BETAS, OPTIMISER_EPSILON, not_finite
from rollmq.learner.algorithms.common.schedules import learning_rate, scheduled_values
from rollmq.learner.native.agent import NativeAgent
from rollmq.native import _kernels
from rollmq.native.mlp import aligned_zeros

# It takes a part's first row, its end, and an array for its share of the gradient. It returns the metrics' sums.
Kernel = Callable[[int, int, np.ndarray], Sequence[float]]
Veto = Callable[[list[float]], bool]  # given a step's metrics, it says whether the weights are to stay as they are

RMSPROP_ALPHA = 0.99
# The parts decide the order of the sums, so these three decide bits, and the number of threads does not.
PART_ROWS = 128  # at least
PART_WORK = 4_000_000  # rows times weights, at least. It takes about half a millisecond
MAX_PARTS = 64


class Descent:
    """For one update, in a `with` block."""

    def __init__(self, agent: NativeAgent, progress: float) -> None:
        self._agent, self.rate = agent, learning_rate(agent.settings, progress)
        self.scheduled = scheduled_values(agent.settings, progress)
        self.gradient = aligned_zeros(len(agent.weights))
        self._spares: list[np.ndarray] = []
        self._pool = ThreadPoolExecutor(agent.threads - 1, "rollmq-update") if agent.threads > 1 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown()

    def step(self, kernel: Kernel, rows: int, unless: Veto | None = None) -> list[float]:
        """Returns the mean of each of the kernel's metrics, and then the gradient's norm before clipping."""
        gradient = self.gradient
        parts = min(rows // PART_ROWS, rows * len(gradient) // PART_WORK, MAX_PARTS)
        sums = self._in_parts(kernel, rows, parts) if parts > 1 else kernel(0, rows, gradient)
        norm = _kernels.norm(gradient)
        if not math.isfinite(sum(sums) + norm):
            raise not_finite(next((total for total in sums if not math.isfinite(total)), sums[1] / rows), norm)
        metrics = [total / rows for total in sums] + [norm]
        if not (unless and unless(metrics)):
            self._move(norm)
        return metrics

    def _move(self, norm: float) -> None:
        agent, gradient, limit = self._agent, self.gradient, self._agent.settings.max_grad_norm
        factor, moments = limit / max(norm, limit), agent.moments
        agent.steps += 1
        if "square_avg" in moments:
            square = moments["square_avg"]
            _kernels.rmsprop(agent.weights, gradient, square, factor, self.rate, RMSPROP_ALPHA, OPTIMISER_EPSILON)
        else:
            arrays = agent.weights, gradient, moments["exp_avg"], moments["exp_avg_sq"]
            _kernels.adam(*arrays, factor, self.rate, *ADAM_BETAS, OPTIMISER_EPSILON, agent.steps)

    def _in_parts(self, kernel: Kernel, rows: int, parts: int) -> list[float]:
        spans, threads = [*itertools.pairwise(rows * part // parts for part in range(parts + 1))], self._agent.threads
        self._spares += [aligned_zeros(len(self.gradient)) for _ in range(min(threads, parts) - len(self._spares))]
        sums: list[Sequence[float]] = []
        for first in range(0, parts, threads):
            own, *others = spans[first : first + threads]
            shares = [self._spares[0] if first else self.gradient, *self._spares[1 : 1 + len(others)]]
            jobs = [
                self._pool.submit(kernel, *span, share)
                for span, share in zip(others, shares[1:], strict=True)
                if self._pool
            ]
            sums += [kernel(*own, shares[0]), *(job.result() for job in jobs)]
            for share in shares if first else shares[1:]:
                self.gradient += share
        return [
            math.fsum(column) if all(map(math.isfinite, column)) else math.nan for column in zip(*sums, strict=True)
        ]


def mean_metrics(steps: Sequence[Sequence[float]], columns: dict[str, int]) -> dict[str, float]:
    """`columns` says where each name is among the results of `Descent.step`."""
    return {name: math.fsum(step[at] for step in steps) / len(steps) for name, at in columns.items() if steps}
