"""Action masks: one flag for each logit of a categorical action."""

from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.heads import CategoricalHead
from rollmq.schemas.spaces.layout import Layout


def flat_mask(mask: Any, width: int, *batch_shape: int) -> np.ndarray:
    if isinstance(mask, tuple | list) and not batch_shape:  # Gymnasium's form for MultiDiscrete
        mask = np.concatenate([np.ravel(part) for part in mask])
    if np.shape(mask) != (*batch_shape, width):
        raise SpaceError(f"{MASK} has shape {np.shape(mask)}, but the action space needs {(*batch_shape, width)}")
    return np.asarray(mask, np.bool_)


def allows_nothing(actions: Layout, masks: np.ndarray) -> np.ndarray:
    """Which of these masks leave some choice without an action."""
    choices = [choice for head in actions.heads if isinstance(head, CategoricalHead) for choice in head.choices]
    return ~np.all([masks[:, choice].any(1) for choice in choices], axis=0)
