"""From observations to an MLP's inputs. Labels become one-hot, and all other numbers pass through a normaliser."""

import numpy as np

from rollmq.native import _kernels
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.spaces.leaves import Leaf


def features(obs: Layout, normaliser: np.ndarray, leaves: Arrays) -> np.ndarray:
    """`normaliser` has a column for each feature: its mean, its scale, and the limit that it is then clipped to."""
    values = leaves[0]
    if len(leaves) > 1 or values.dtype.char not in "fd":
        values = np.hstack([*map(_flat, obs.leaves, leaves)], dtype=np.float64)
    if not (values.flags.c_contiguous and values.flags.aligned):
        values = values.copy()
    result = np.empty((len(values), normaliser.shape[1]), np.float32)
    _kernels.normalise(normaliser, values, values.itemsize == 8, result)
    return result


def _flat(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    values = values.reshape(len(values), leaf.size)
    if not leaf.categorical:
        return values[:, : leaf.feature_width]  # which is nothing of a text
    entries, labels = leaf.one_hot_columns
    return values[:, entries] == labels
