"""The kernels for the distribution of an action space: noise, samples and log-probabilities."""

import functools

import numpy as np

from rollmq.native import _kernels
from rollmq.schemas.spaces.heads import CategoricalHead, GaussianHead
from rollmq.schemas.spaces.layout import Arrays, Layout


class NativeDistribution:
    """An action is one row of float32, in which a categorical entry is its index. `squash` has a flag for each row."""

    def __init__(self, action: Layout) -> None:
        entries: list[tuple[int, int, int]] = []
        ranges = []
        for head in action.heads:
            size, columns = head.leaf.size, range(head.start, head.start + head.leaf.size)
            if isinstance(head, CategoricalHead):
                entries += [(choice.stop - choice.start, choice.start, 0) for choice in head.choices]
            else:
                kind = _kernels.GAUSSIAN if isinstance(head, GaussianHead) else _kernels.BERNOULLI
                entries += [(kind, column, column + size) for column in columns]
            ranges.append(np.column_stack(head.spans) if isinstance(head, GaussianHead) else np.zeros((size, 2)))
        self._action = action
        self.entries = np.array(entries, np.int32)  # each one's kind of head, its column, and a Gaussian's second
        self.ranges = np.vstack(ranges, dtype=np.float32)  # the middle of each Gaussian's Box, and half its length
        self._description = self.entries, self.ranges, action.params_width

    def noise(self, keys: np.ndarray, steps: np.ndarray) -> np.ndarray:
        noise = np.empty((len(keys), self._action.params_width), np.float32)
        _kernels.noise(self._description, np.ascontiguousarray(keys), steps, noise)
        return noise

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: np.ndarray | None) -> np.ndarray | None:
        """None if a sample is not finite."""
        actions = np.empty((len(params), len(self.entries)), np.float32)
        return actions if _kernels.sample(self._description, squash, params, noise, actions) else None

    def logp(self, params: np.ndarray, actions: np.ndarray, squash: np.ndarray | None = None) -> np.ndarray:
        logp = np.empty(len(params), np.float32)
        _kernels.logp(self._description, squash, params, actions, logp)
        return logp

    def from_leaves(self, leaves: Arrays) -> np.ndarray:
        pairs = zip(self._action.leaves, leaves, strict=True)
        parts = [(values - leaf.low if leaf.categorical else values).reshape(-1, leaf.size) for leaf, values in pairs]
        return np.hstack(parts, dtype=np.float32)

    def to_leaves(self, actions: np.ndarray) -> Arrays:
        leaves, start = [], 0
        for leaf in self._action.leaves:
            values = actions[:, start : (start := start + leaf.size)].reshape(-1, *leaf.shape)
            values = values.astype(np.int64) + leaf.low if leaf.categorical else values
            leaves.append(values.astype(leaf.dtype, copy=False))
        return leaves


distribution_of = functools.lru_cache(64)(NativeDistribution)


def standard_normal(key: int, count: int) -> np.ndarray:
    """NumPy's own calls the system's exp and log."""
    one_gaussian = np.array([_kernels.GAUSSIAN, 0, 1], np.int32), np.zeros(2, np.float32), 2
    noise = np.empty((count, 2), np.float32)
    _kernels.noise(one_gaussian, np.full(count, key, np.uint64), np.arange(count, dtype=np.uint64), noise)
    return noise[:, 0].copy()


def exp(values: np.ndarray) -> np.ndarray:
    _kernels.exp(result := np.array(values, np.float32, order="C"))
    return result


def log(values: np.ndarray) -> np.ndarray:
    _kernels.log(result := np.array(values, np.float32, order="C"))
    return result
