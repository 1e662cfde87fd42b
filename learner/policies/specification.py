"""What both engines must agree on about the built-in policies. It needs no torch."""

from collections.abc import Callable
from typing import Final

import numpy as np

from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.heads import GaussianHead
from rollmq.schemas.spaces.layout import Layout
from rollmq.schemas.spaces.leaves import Leaf

DEFAULT_HIDDEN = 64, 64
DEFAULT_ACTIVATION: Final = "tanh"
LOG_STD_RANGE = -10.0, 2.0  # where a network gives them
ACTOR_GAIN = 0.01  # of its last layer's initial weights
CLIP = 10.0  # of normalised observations and rewards
VARIANCE_FLOOR = 1e-8


def image_geometry(leaf: Leaf) -> tuple[bool, tuple[int, ...]]:
    """Whether its colour is its last axis, and its rows and columns."""
    colour_last = len(leaf.shape) > 2 and leaf.shape[-1] < leaf.shape[-3]
    return colour_last, leaf.shape[-3:-1] if colour_last else leaf.shape[-2:]


def needs_cnn(leaf: Leaf) -> bool:
    return leaf.is_image and not leaf.in_sequence and min(image_geometry(leaf)[1]) >= 36


def is_normalised(leaf: Leaf) -> bool:
    """Whether `normalise_obs` applies to it."""
    return leaf.continuous and not leaf.is_image and leaf.path != (MASK,)


def require_features(obs: Layout) -> None:
    if not obs.feature_width:
        names = " and ".join(leaf.name for leaf in obs.leaves)
        raise UsageError(
            f"The built-in policy reads no text, and so would see nothing of {names}. Turn the text into numbers with "
            "a --wrapper, or read it in a module of your own, with --policy."
        )


def merge_moments(
    mean: np.ndarray, variance: np.ndarray, new_mean: np.ndarray, new_variance: np.ndarray, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Chan's merge, where the new values are this share of all. A sum of squares would lose a small spread."""
    shift = new_mean - mean
    return mean + share * shift, (1 - share) * variance + share * new_variance + share * (1 - share) * shift**2


def env_units(
    action: Layout, bounded_only: bool = False, log: Callable[[np.ndarray], np.ndarray] = np.log
) -> np.ndarray | None:
    """A row of factors and a row of offsets for the params, or None where they would change nothing."""
    factor, offset = np.ones(action.params_width), np.zeros(action.params_width)
    for head in action.heads:
        if isinstance(head, GaussianHead):
            middle, spread = head.ranges[1:] if bounded_only else head.initial
            factor[head.means], offset[head.means], offset[head.log_stds] = spread, middle, log(spread)
            if not bounded_only:  # a locked entry has nothing to learn
                factor[head.columns] *= np.tile(~head.locked, 2)
    return None if (factor == 1).all() and not offset.any() else np.stack([factor, offset], dtype=np.float32)


def log_std_limits(action: Layout) -> np.ndarray:
    """A row with the lowest value of each parameter, and a row with the highest, for a network that gives them all."""
    limits = np.array([[-np.inf], [np.inf]], np.float32).repeat(action.params_width, 1)
    for head in action.heads:
        if isinstance(head, GaussianHead):
            limits[0, head.log_stds], limits[1, head.log_stds] = LOG_STD_RANGE
    return limits


def actor_columns(action: Layout) -> np.ndarray:
    """The parameters that come from an actor whose log standard deviations are weights of their own."""
    spans = [head.means if isinstance(head, GaussianHead) else head.columns for head in action.heads]
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])


def is_bounded_box(action: Layout) -> bool:
    """Whether it has only Boxes, whose entries all have finite bounds."""
    return all(isinstance(head, GaussianHead) and (head.ranges[0] | head.locked).all() for head in action.heads)
