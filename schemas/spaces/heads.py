"""What a policy's output means. One row of parameters holds a head for each leaf of the action space."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from rollmq.schemas.spaces.leaves import Leaf

_DTYPE_ENDS = 65504, 2**31 - 1, 2**31, 2**32 - 1  # of float16, int32 and uint32


@dataclass(frozen=True)
class Head:
    """The columns, from `start` on, that describe the distribution of one leaf's actions."""

    leaf: "Leaf"
    start: int

    @property
    def width(self) -> int:
        raise NotImplementedError

    @cached_property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)


class GaussianHead(Head):
    """A mean for each entry, and then a log standard deviation for each."""

    @property
    def width(self) -> int:
        return 2 * self.leaf.size

    @cached_property
    def means(self) -> slice:
        return slice(self.start, self.start + self.leaf.size)

    @cached_property
    def log_stds(self) -> slice:
        return slice(self.means.stop, self.columns.stop)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.leaf.low, np.float64).ravel(), np.array(self.leaf.high, np.float64).ravel()

    @cached_property
    def locked(self) -> np.ndarray:
        """Which entries can take only one value."""
        low, high = self.bounds
        return (low == high) & (np.abs(low) < 1e30)

    @cached_property
    def initial(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation with which to begin the search for each entry's best value."""
        # Envs write "no bound" as a huge number, or as the last one of their dtype.
        has_low, has_high = ((np.abs(bound) < 1e18) & ~np.isin(np.abs(bound), _DTYPE_ENDS) for bound in self.bounds)
        low, high = np.where(has_low, self.bounds[0], -np.inf), np.where(has_high, self.bounds[1], np.inf)
        # A single bound that keeps an entry from 0 ± 1 is the only hint of its scale.
        above, below = ~has_high & (low > -1), ~has_low & (high < 1)
        high = np.where(above, np.where(above, low, 0) + np.maximum(low, 2), high)
        low = np.where(below, np.where(below, high, 0) - np.maximum(-high, 2), low)
        known = np.isfinite(low) & np.isfinite(high)
        low, high = np.where(known, low, -1), np.where(known, high, 1)
        # The usual spread of 1, if that is from a quarter to half of the range. A wider one learns more slowly.
        return (low + high) / 2, np.where(low < high, np.clip(1, (high - low) / 4, (high - low) / 2), 1)

    @cached_property
    def ranges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which entries have finite bounds, the middle of each range, and half its length. The others get 0 and 1."""
        low, high = self.bounds
        bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return bounded, (low + high) / 2, (high - low) / 2

    @cached_property
    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The same middles and halves, but a locked entry's range is its one point."""
        _, middle, half = self.ranges
        return np.where(self.locked, self.bounds[0], middle), np.where(self.locked, 0, half)


class CategoricalHead(Head):
    """For each entry in turn, a logit for each value that it can take."""

    @property
    def width(self) -> int:
        return sum(self.leaf.counts)

    @cached_property
    def choices(self) -> list[slice]:
        """The columns of each entry's logits."""
        result, start = [], self.start
        for count in self.leaf.counts:
            result.append(slice(start, start + count))
            start += count
        return result


class BernoulliHead(Head):
    """One logit for each entry."""

    @property
    def width(self) -> int:
        return self.leaf.size
