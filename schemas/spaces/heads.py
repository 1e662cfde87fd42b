"""What a policy's output means. One row of parameters holds a head for each leaf of the action space."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from rollmq.schemas.spaces.leaves import Leaf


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
    def ranges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which entries have finite bounds, the middle of each range, and half its length. The others get 0 and 1."""
        low, high = (np.array(bound, np.float64).ravel() for bound in (self.leaf.low, self.leaf.high))
        bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return bounded, (low + high) / 2, (high - low) / 2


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
