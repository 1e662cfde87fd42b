"""From a torch module to an `MlpPolicy`, if it is an unchanged built-in MLP."""

from collections.abc import Collection
from typing import Any

import numpy as np
from torch import nn

from rollmq.learner.export import module_validation
from rollmq.learner.export.mlp_policy import mlp_policy
from rollmq.learner.native.support import obstacle_in_network, obstacle_in_recurrence
from rollmq.learner.policies.networks import architecture_of
from rollmq.learner.policies.normalisation import Normalised
from rollmq.native.network import NativeNetwork
from rollmq.schemas.policy_file import MlpPolicy
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import hidden_keys, leaf_indices
from rollmq.schemas.spaces.description import Spaces


class MlpConverter:
    def __init__(self, spaces: Spaces, critic_only: Collection[str] = ()) -> None:
        self._layouts, self._critic_only = PolicyLayouts(spaces), hidden_keys(spaces.observation, critic_only)
        self._check_rows = module_validation.CheckRows(self._layouts.obs)

    def __call__(self, policy: Any) -> MlpPolicy | str:
        """Or why the native engine cannot run it."""
        is_normalised, layouts = isinstance(policy, Normalised), self._layouts
        built = architecture_of(policy.module if is_normalised else policy) if isinstance(policy, nn.Module) else None
        if not built:
            return "has only `rollmq.Policy` with its own layers and without hooks, and this module is not that"
        if obstacle := obstacle_in_recurrence(built.recurrent) or obstacle_in_network(layouts, built.hidden):
            return obstacle
        if seen := [key for key in self._critic_only if key not in built.critic_only]:
            raise module_validation.actor_sees(seen)
        weights = module_validation.checked_weights(policy)
        tensors = weights if is_normalised else {f"module.{name}": value for name, value in weights.items()}
        rows, info = self._check_rows(policy), module_validation.graph_info(policy, layouts, block=0)
        info = info.for_actor(built.critic_only)
        try:
            converted = mlp_policy(tensors, layouts, built.hidden, built.activation == "relu", info)
        except (KeyError, ValueError):
            return "cannot run a policy that was made for other spaces"
        # Its structure does not show all that a forward depends on, such as a patched class or a global hook.
        wanted = module_validation.outputs(module_validation.safe_to_run(policy, layouts.obs, built_in=True), rows)
        rows = [rows[index] for index in leaf_indices(layouts.spaces.observation, info.spaces.observation)]
        with np.errstate(all="ignore"):
            difference = module_validation.difference(NativeNetwork(converted).run(rows), wanted)
        if difference <= module_validation.DRIFT:
            return converted
        return "computes something else than this module does, whose forward must have been patched"
