"""Chooses the actions of one policy's timesteps in the rollout buffer, with the networks of one order."""

from collections.abc import Mapping

import numpy as np

from rollmq.schemas.policy_file import Network
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire.orders import Order
from rollmq.workers.inference.policy_runner import PolicyRunner
from rollmq.workers.rollout.buffer import RolloutBuffer


class ActionSelector:
    """It gives the policy runner each timestep's network, recurrent state and noise, and stores what comes back."""

    def __init__(self, buffer: RolloutBuffer, policy: str, order: Order, networks: Mapping[str, Network]) -> None:
        self.buffer, self.order = buffer, order
        own_graphs = order.policies.get(policy, ("",))
        self._own_count = len(own_graphs)
        graphs = (*own_graphs, *order.opponents)
        self.runner = PolicyRunner(buffer.layouts, [networks[name] if name else None for name in graphs])
        buffer.set_state_width(self.runner.state_width)

    def act(self, indices: np.ndarray) -> Arrays:
        buffer = self.buffer
        if not len(indices):
            return buffer.layouts.action.empty(0)
        obs = [leaf.take(indices, 0) for leaf in buffer.obs]
        mask = buffer.mask[indices] if buffer.mask.size else None
        state = None
        if self.runner.state_width:
            t, trajectories = buffer.fields(indices, "t", "trajectory")
            state = np.where(t[:, None] > 0, buffer.next_states[trajectories], 0)
        network_of = self._network_of(indices)
        choice = self.runner.choose(
            obs, self._noise(indices, network_of), self.order.deterministic, mask, state, network_of
        )
        buffer.set_actions(indices, choice.actions, choice.params)
        if state is not None:
            buffer.state[indices], buffer.next_states[trajectories] = state, choice.next_state
        return choice.actions

    def record_logp(self) -> np.ndarray:
        """Gives new actions their log-probability and version, in bulk. Returns those whose logp is not finite."""
        buffer = self.buffer
        if not len(indices := np.flatnonzero(buffer.needs_logp)):
            return indices
        buffer.needs_logp[indices] = False
        actions = [leaf.take(indices, 0) for leaf in buffer.action]
        logp = self.runner.logp(buffer.params.take(indices, 0), actions, self._network_of(indices))
        buffer.meta["logp"][indices] = logp
        # A frozen opponent's timesteps get the version -1, and never become rows.
        opponent = buffer.meta["opponent"][indices] if self.order.opponents else False
        buffer.meta["version"][indices] = np.where(opponent, -1, self.order.version)
        return indices[~np.isfinite(logp)]

    def noise_ahead(self, indices: np.ndarray, steps: int) -> np.ndarray:
        """The noise of these timesteps' slots for so many steps, by step and then by slot."""
        keys, first_steps = self.buffer.fields(indices, "noise_key", "step")
        numbers = (first_steps + np.arange(steps)[:, None]).ravel()
        noise = self.runner.slot_noise(np.tile(keys, steps), numbers, self.order.deterministic)
        return noise.reshape(steps, len(indices), -1)

    def _noise(self, indices: np.ndarray, network_of: np.ndarray | None) -> np.ndarray:
        deterministic = self.order.deterministic
        keys, steps = self.buffer.fields(indices, "noise_key", "step")
        noise = self.runner.slot_noise(keys, steps, deterministic)
        if network_of is not None and self.order.opponents:  # they act as the policy does, unless they are random
            for network in np.unique(network_of[network_of >= self._own_count]).tolist():
                rows = network_of == network
                noise[rows] = self.runner.slot_noise(keys[rows], steps[rows], deterministic, network)
        return noise

    def _network_of(self, indices: np.ndarray) -> np.ndarray | None:
        if len(self.runner.networks) == 1:
            return None
        task, slot, episode, is_opponent = self.buffer.fields(indices, "task", "slot", "episode", "opponent")
        own = task % self._own_count
        if not self.order.opponents:
            return own
        # Opponents change with pairs of slots and of episodes, so that each is met from both sides.
        opponent = (slot // 2 + episode // 2) % len(self.order.opponents)
        return np.where(is_opponent, self._own_count + opponent, own)
