"""Where the weights of `rollmq.Policy` lie in the one flat array that the kernels take."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rollmq.native import _kernels
from rollmq.schemas.spaces.heads import BernoulliHead, CategoricalHead, GaussianHead
from rollmq.schemas.spaces.layout import Layout


@dataclass(frozen=True)
class WeightLayout:
    size: int
    places: tuple[np.ndarray, ...]  # for each of torch's tensors in turn, and in its shape

    def pack(self, tensors: Iterable[np.ndarray]) -> np.ndarray:
        flat = np.zeros(self.size, np.float32)
        for place, values in zip(self.places, tensors, strict=True):
            flat[place] = values
        return flat

    def unpack(self, flat: np.ndarray) -> list[np.ndarray]:
        return [flat[place] for place in self.places]


def mlp_layout(widths: Sequence[int], start: int = 0) -> WeightLayout:
    """For each layer's weights and then its biases, as `torch.nn.Linear` has them."""
    places, end = [], start
    for inputs, outputs in itertools.pairwise(widths):
        rows = end + np.arange((inputs + 1) * _padded(outputs)).reshape(inputs + 1, -1)
        places += [np.ascontiguousarray(rows[:inputs, :outputs].T), rows[inputs, :outputs]]
        end += rows.size
    return WeightLayout(end, tuple(places))


@functools.lru_cache(16)
def actor_critic_layout(widths: tuple[int, ...], action: Layout) -> WeightLayout:
    """`widths` are the actor's. The tensors are the log standard deviations, the actor's and the critic's."""
    actor = mlp_layout(widths)
    critic = mlp_layout((*widths[:-1], 1), actor.size)
    stds = [critic.size + outputs for head, outputs in _outputs(action) if isinstance(head, GaussianHead)]
    return WeightLayout(critic.size + _padded(widths[-1]), (*stds, *actor.places, *critic.places))


def kernel_heads(action: Layout) -> np.ndarray:
    heads: list[int] = []
    for head in action.heads:
        kind = _kernels.BERNOULLI if isinstance(head, BernoulliHead) else _kernels.GAUSSIAN
        heads += head.leaf.counts if isinstance(head, CategoricalHead) else [kind] * head.leaf.size
    return np.array(heads, np.int32)


def kernel_units(action: Layout, scale: np.ndarray | None) -> np.ndarray:
    """From a policy's row of factors and row of offsets, which have a column for each of its params."""
    if scale is None:
        scale = np.array([[1], [0]]).repeat(action.params_width, 1)
    parts = [
        np.vstack([scale[:, head.means], scale[:, head.log_stds]])
        if isinstance(head, GaussianHead)
        else np.zeros((4, head.width))
        for head in action.heads
    ]
    return np.ascontiguousarray(np.hstack(parts), np.float32)


def kernel_actions(action: Layout, leaves: Sequence[np.ndarray]) -> np.ndarray:
    """One row for each action, in which a categorical entry is its index."""
    parts = [
        values - leaf.low if leaf.categorical else values for leaf, values in zip(action.leaves, leaves, strict=True)
    ]
    return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float32)


def _outputs(action: Layout) -> list[tuple[object, np.ndarray]]:
    """The actor's outputs that belong to each head. A Gaussian's are its means."""
    sizes = [head.leaf.size if isinstance(head, GaussianHead) else head.width for head in action.heads]
    return list(zip(action.heads, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True))


def _padded(width: int) -> int:
    return -(-width // _kernels.PAD) * _kernels.PAD
