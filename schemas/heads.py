"""What a policy's output means: one row of parameters holds a head for each leaf of the action space."""

from dataclasses import dataclass

import numpy as np

from rollmq.schemas.spaces import Layout, Leaf


@dataclass(frozen=True)
class Head:
    """Box: the means, then the log standard deviations. MultiBinary: a logit each. Otherwise: each entry's logits."""

    leaf: Leaf
    start: int
    stop: int

    @property
    def choices(self) -> list[slice]:
        """The columns of each categorical entry."""
        result, start = [], self.start
        for count in self.leaf.counts:
            result.append(slice(start, start + count))
            start += count
        return result


def heads(actions: Layout) -> list[Head]:
    result, start = [], 0
    for leaf in actions.leaves:
        width = 2 * leaf.size if leaf.kind == "box" else leaf.size if leaf.kind == "multi_binary" else sum(leaf.counts)
        result.append(Head(leaf, start, start + width))
        start += width
    return result


def mask_width(actions: Layout) -> int:
    """A mask has an entry for each logit, so only Discrete and MultiDiscrete actions can have one."""
    return heads(actions)[-1].stop if all("discrete" in leaf.kind for leaf in actions.leaves) else 0


def ranges(leaf: Leaf) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which entries of a Box have a finite range; and the middle and half the length of each, or else 0 and 1."""
    low, high = (np.array(bound, np.float64).ravel() for bound in (leaf.low, leaf.high))
    bounded = (np.abs(low) < 1e30) & (np.abs(high) < 1e30) & (low < high)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return bounded, (low + high) / 2, (high - low) / 2
