"""From the tensors of a built-in MLP policy, under the names that its torch module gives them, to an `MlpPolicy`."""

from collections.abc import Mapping, Sequence

import numpy as np

from rollmq.learner.policies.specification import CLIP, VARIANCE_FLOOR, actor_columns, log_std_limits
from rollmq.native.mlp import aligned_zeros, layer_places, mlp_size
from rollmq.schemas.policy_file import GraphInfo, MlpPolicy
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import leaf_indices
from rollmq.schemas.spaces.heads import GaussianHead
from rollmq.schemas.spaces.layout import Layout

Tensors = Mapping[str, np.ndarray]


def layer_names(tower: str, hidden_layers: int) -> list[str]:
    return [*(f"{tower}.body.{2 * index}" for index in range(hidden_layers)), f"{tower}.head"]


def normaliser(obs: Layout, tensors: Tensors, leaves: Sequence[int]) -> np.ndarray:
    """A row of the features' means, a row of their scales, and a row of the limits that they are then clipped to.

    The features are those of the leaves with these indices.
    """
    table, start = np.array([[0], [1], [np.inf]]).repeat(sum(obs.leaves[i].feature_width for i in leaves), 1), 0
    for index in leaves:
        leaf = obs.leaves[index]
        own = table[:, start : (start := start + leaf.feature_width)]
        if (mean := tensors.get(f"moments.{index}.mean")) is not None:
            own[0], own[2] = mean.ravel(), CLIP
            own[1] = 1 / np.sqrt(tensors[f"moments.{index}.variance"].ravel() + VARIANCE_FLOOR)
        elif leaf.is_image:
            own[1] = 1 / 255
    return table


def mlp_policy(
    tensors: Tensors, layouts: PolicyLayouts, hidden: tuple[int, ...], relu: bool, info: GraphInfo
) -> MlpPolicy:
    """Log standard deviations that are weights of their own become outputs that have only a bias."""
    action, gives_stds = layouts.action, "module.tower.head.bias" in tensors
    whole, seen = layouts.spaces.observation, info.spaces.observation
    table = normaliser(layouts.obs, tensors, leaf_indices(whole, seen))
    widths = table.shape[1], *hidden, action.params_width
    weights = aligned_zeros(mlp_size(widths))
    names = layer_names("module.tower" if gives_stds else "module.actor", len(hidden))
    for name, (weight, bias) in zip(names, layer_places(widths), strict=True):
        outputs = slice(None) if gives_stds or name != names[-1] else actor_columns(action)
        weight.view(weights)[outputs], bias.view(weights)[outputs] = tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    units = np.array([[-np.inf], [np.inf], [1], [0]], np.float32).repeat(action.params_width, 1)
    if gives_stds:
        units[:2] = log_std_limits(action)
    else:
        for index, head in enumerate(head for head in action.heads if isinstance(head, GaussianHead)):
            bias.view(weights)[head.log_stds] = tensors[f"module.log_std.{index}"]
    units[2:] = tensors.get("module.env_units", units[2:])
    return MlpPolicy(info, widths, relu, table.tobytes(), weights.view(np.uint8).data, units.tobytes())
