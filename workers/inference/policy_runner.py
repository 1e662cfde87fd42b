"""Chooses actions: runs a network, checks its output, applies the mask and samples. Arrays go in and arrays come out.

Every action that rollmq chooses comes from here, whether for the rollout loop, its fast path, a gateway or a server.
"""

import functools
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import leaf_indices
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.workers.inference.action_sampling import NOT_FINITE, ActionSampler, Squash, epsilon_greedy


class Choice(msgspec.Struct, frozen=True, gc=False):
    params: np.ndarray  # the logits of masked actions are minus infinity
    actions: Arrays  # as sampled; `Layout.for_env` makes the env's copies
    next_state: np.ndarray | None  # of a recurrent policy


class PolicyRunner:
    """Runs one policy's networks. It has several where each task has its own, or where there are opponents.

    None in place of a network acts at random. `network_of` gives each row's index among the networks.
    """

    def __init__(self, layouts: PolicyLayouts, networks: Sequence[Network | None]) -> None:
        self.networks = networks
        self.state_width = max(network.info.state if network else 0 for network in networks)
        self._sampler = _sampler_for(layouts.action, any(network and network.native for network in networks))
        self._squashes = np.array([bool(network and network.info.squash) for network in networks])
        self._any_squashes = bool(self._squashes.any())
        whole = layouts.spaces.observation
        # A network has no inputs for what only the critic sees.
        self._leaves_seen = {
            network: leaf_indices(whole, network.info.spaces.observation)
            for network in networks
            if network and network.info.spaces.observation != whole
        }

    def noise(self, count: int, uniforms: Callable[[int], np.ndarray], deterministic: bool) -> np.ndarray:
        """For `count` rows. `uniforms(width)` is called only if the actions are to be sampled."""
        random, width = self.networks[0] is None, self._sampler.width
        if deterministic and not random:
            return np.zeros((count, width))
        return self._sampler.noise(uniforms(width), random)

    def slot_noise(self, keys: np.ndarray, steps: np.ndarray, deterministic: bool, network: int = 0) -> np.ndarray:
        """For the rows of a run's slots, whose noise is a function of their keys and steps."""
        random = self.networks[network] is None
        noise = self._sampler.slot_noise(keys, steps.astype(np.uint64), random)
        return np.zeros_like(noise) if deterministic and not random else noise

    def choose(
        self,
        obs: Arrays,
        noise: np.ndarray,
        deterministic: bool,
        mask: np.ndarray | None = None,
        state: np.ndarray | None = None,
        network_of: np.ndarray | None = None,
    ) -> Choice:
        if network_of is None:
            params, next_state = self._forward(self.networks[0], obs, mask, state, deterministic)
            return Choice(params, self._sampler.sample(params, noise, self._any_squashes), next_state)
        params, next_state = self._forward_each(network_of, obs, mask, state, deterministic)
        return Choice(params, self._sampler.sample(params, noise, self._squash(network_of)), next_state)

    def logp(self, params: np.ndarray, actions: Arrays, network_of: np.ndarray | None = None) -> np.ndarray:
        return self._sampler.logp(params, actions, self.networks[0] is None, self._squash(network_of))

    def _squash(self, network_of: np.ndarray | None) -> Squash:
        if network_of is None or not self._any_squashes:
            return self._any_squashes
        return self._squashes[network_of, None]

    def _forward(
        self,
        network: Network | None,
        obs: Arrays,
        mask: np.ndarray | None,
        state: np.ndarray | None,
        deterministic: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        next_state = None
        if network in self._leaves_seen:
            obs = [obs[index] for index in self._leaves_seen[network]]
        if network is None:
            params = np.zeros((len(obs[0]), self._sampler.width), np.float32)
        elif state is None or not network.info.state:
            params = network(obs)[0]
        else:
            params, next_state = network([*obs, state])
        if params.shape != (len(obs[0]), self._sampler.width):
            raise Error(f"the policy gives parameters of shape {params.shape}, which do not fit the action space")
        all_finite = self._sampler.surely_finite(params)
        if mask is not None:
            params = np.where(mask, params, np.float32(-np.inf))
        if not (all_finite or self._sampler.are_valid(params)):
            raise Error(NOT_FINITE)
        if network and network.info.epsilon is not None:
            params = epsilon_greedy(params, 0.0 if deterministic else network.info.epsilon, self._sampler.log)
        return params, next_state

    def _forward_each(
        self,
        network_of: np.ndarray,
        obs: Arrays,
        mask: np.ndarray | None,
        state: np.ndarray | None,
        deterministic: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        params = np.zeros((len(network_of), self._sampler.width), np.float32)
        next_state = np.zeros((len(network_of), self.state_width), np.float32)
        for index in np.unique(network_of).tolist():
            network, rows = self.networks[index], np.flatnonzero(network_of == index)
            width = network.info.state if network else 0
            own_obs = [leaf[rows] for leaf in obs]
            own_mask = None if mask is None else mask[rows]
            own_state = None if state is None else state[rows, :width]
            params[rows], own_next_state = self._forward(network, own_obs, own_mask, own_state, deterministic)
            if own_next_state is not None:
                next_state[rows, :width] = own_next_state
        return params, next_state


@functools.lru_cache(64)
def _sampler_for(actions: Layout, native: bool) -> ActionSampler:
    if not native:
        return ActionSampler(actions)
    from rollmq.workers.inference.native_sampling import NativeSampler  # the kernels may not have been built

    return NativeSampler(actions)
