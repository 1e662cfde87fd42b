"""A saved policy that acts without torch, as `rollmq.load` returns it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollmq.schemas.policy_file import Network, PolicyGraph
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import OWN_OBSERVATION
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.json_values import read_value
from rollmq.workers.inference.onnx_network import OnnxNetwork
from rollmq.workers.inference.request_runner import RequestRunner


class LoadedPolicy(PolicyGraph):
    """It normalises observations as training did. `Sampler.publish` takes it too."""

    def __init__(self, data: bytes, seed: int | None = None) -> None:
        self._network = OnnxNetwork(data)
        super().__init__(data, self._network.info.spaces, critic_only=self._network.info.critic_only or ())
        self._layouts = PolicyLayouts(self._spaces)
        self._runner = RequestRunner(self._layouts, self._network, np.random.default_rng(seed))
        self._state: np.ndarray | None = None
        self.observation_space, self.action_space = to_gym(self._spaces.observation), to_gym(self._spaces.action)

    def reset(self) -> None:
        """Clears a recurrent policy's memory. Call it when an episode starts."""
        self._state = None

    def act(self, obs: Any, *, deterministic: bool = True, mask: Any = None) -> Any:
        """The action for one observation, or the actions for a batch of them, within the space's bounds."""
        layout, runner = self._layouts.obs, self._runner
        if self._critic_only and layout.space.kind != "dict" and isinstance(obs, Mapping):
            obs = obs.get(OWN_OBSERVATION, obs)  # as a batch of its run has it
        batch_shape = layout.batch_shape(obs)
        leaves = read_value(layout, obs, *batch_shape)
        allowed = runner.mask(leaves, mask, *batch_shape)
        leaves = leaves if batch_shape else [array[None] for array in leaves]
        kept = self._state is not None and len(self._state) == len(leaves[0])
        choice = runner.choose(leaves, allowed, self._state if kept else None, deterministic)
        actions, samples, self._state = self._layouts.env_action, choice.actions, choice.next_state
        return actions.nest(actions.for_env(samples)) if batch_shape else actions.each_for_env(samples)[0]


def network_of(policy: LoadedPolicy) -> Network:
    """A loaded policy is public, so this is not among its attributes."""
    return policy._network  # noqa: SLF001
