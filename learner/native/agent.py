"""One policy in training on the native engine. Its tensors are views of flat arrays, under torch's names for them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.export.mlp_policy import layer_names, mlp_policy, normaliser
from rollmq.learner.policies.specification import env_units, is_normalised, merge_moments, require_features
from rollmq.learner.training.ranks.process_group import SINGLE_PROCESS
from rollmq.native import _kernels
from rollmq.native.distribution import distribution_of, log, standard_normal
from rollmq.native.features import features
from rollmq.native.mlp import Place, aligned_zeros, layer_places, padded
from rollmq.schemas import policy_file
from rollmq.schemas.policy_file import GraphInfo, MlpPolicy
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import critic_space, leaf_indices, split
from rollmq.schemas.spaces.layout import Arrays, layout

Places = dict[str, Place]
POLICY = "policy."  # begins the names of what is published


class NativeAgent:
    """Its algorithm's `prepare` lays out the weights and gives them their first values, drawn from `rng`."""

    process_group = SINGLE_PROCESS

    def __init__(
        self,
        layouts: PolicyLayouts,
        settings: Any,
        threads: int,
        rng: np.random.Generator,
        critic_only: Sequence[str] = (),
    ) -> None:
        self.layouts, self.settings, self.threads, self.rng = layouts, settings, threads, rng
        self._critic_only, whole = critic_only, layouts.spaces.observation
        self._critic_obs = layout(critic_space(whole, critic_only), "obs")
        self._critic_leaves = leaf_indices(whole, self._critic_obs.space)
        for part in filter(None, split(whole, critic_only)):
            require_features(layout(part, "obs"))
        self.actor_inputs = layout(split(whole, critic_only)[0], "obs").feature_width  # the first of the features
        self.distribution, self.relu, self.squash = (
            distribution_of(layouts.action),
            settings.activation == "relu",
            False,
        )
        self.tensors: dict[str, np.ndarray] = {}
        self.weights = self.targets = aligned_zeros(0)
        self.places: Places = {}  # in `weights`, in the order of torch's parameters
        self.moments: dict[str, np.ndarray] = {}  # the optimiser's, each laid out as the weights are
        self.steps = 0  # of the optimiser
        self.replay_buffer: ReplayBuffer | None = None
        self.discounted_returns: dict[str, float] = {}  # of the running episodes, for scaling the rewards
        self._add_moments("return_moments", ())
        for index, leaf in enumerate(layouts.obs.leaves):
            if settings.normalise_obs and is_normalised(leaf):
                self._add_moments(f"{POLICY}moments.{index}", leaf.shape)

    # Building.

    def widths(self, outputs: int) -> np.ndarray:
        """The actor's."""
        return np.array([self.actor_inputs, *self.settings.hidden, outputs], np.int32)

    def critic_widths(self, more_inputs: int = 0) -> np.ndarray:
        return np.array([self.layouts.obs.feature_width + more_inputs, *self.settings.hidden, 1], np.int32)

    def lay_out(self, size: int, places: Places, moments: Sequence[str] = ("exp_avg", "exp_avg_sq")) -> None:
        self.weights, self.places = aligned_zeros(size), places
        self.moments = {name: aligned_zeros(size) for name in moments}
        self.tensors |= views(places, self.weights)

    def add_targets(self, places: Places, source: np.ndarray) -> None:
        self.targets = aligned_zeros(len(source))
        self.targets[:] = source
        self.tensors |= views(places, self.targets)

    def initialise_tower(self, tower: str, last_gain: float) -> None:
        names = layer_names(tower, len(self.settings.hidden))
        for name in names:
            weight = self.tensors[f"{name}.weight"]
            weight[...] = _orthogonal(weight.shape, self.rng) * np.float32(
                last_gain if name == names[-1] else math.sqrt(2)
            )

    def scale_actions(self) -> None:
        if self.settings.scale_actions and (units := env_units(self.layouts.action, log=log)) is not None:
            self.tensors[f"{POLICY}module.env_units"] = units

    def _add_moments(self, name: str, shape: tuple[int, ...]) -> None:
        moments = {"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)}
        self.tensors |= {f"{name}.{key}": value for key, value in moments.items()}

    # Training.

    @property
    def policy(self) -> MlpPolicy:
        epsilon = self.tensors.get(f"{POLICY}epsilon")
        share = None if epsilon is None else min(epsilon.item(), 1.0)
        spaces = self.layouts.spaces
        info = GraphInfo(policy_file.format_for(spaces), spaces, epsilon=share, squash=self.squash)
        info = info.for_actor(self._critic_only)
        return mlp_policy(self.policy_tensors, self.layouts, tuple(self.settings.hidden), self.relu, info)

    @property
    def policy_tensors(self) -> dict[str, np.ndarray]:
        return {name.removeprefix(POLICY): value for name, value in self.tensors.items() if name.startswith(POLICY)}

    def encoder(self) -> Callable[[Arrays], np.ndarray]:
        """From observations to the critic's features, with the normaliser as it is now."""
        table = normaliser(self.layouts.obs, self.policy_tensors, self._critic_leaves)
        return lambda obs: features(self._critic_obs, table, [obs[index] for index in self._critic_leaves])

    def update_statistics(self, obs: Arrays) -> None:
        for index, values in enumerate(obs):
            if f"{POLICY}moments.{index}.count" in self.tensors:
                self.update_moments(f"{POLICY}moments.{index}", values)

    def update_moments(self, name: str, values: np.ndarray) -> None:
        count, mean, variance = (self.tensors[f"{name}.{key}"] for key in ("count", "mean", "variance"))
        count += len(values)
        mean[...], variance[...] = merge_moments(mean, variance, *moments_of(values), share=len(values) / count.item())


def moments_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance over the rows."""
    mean, variance = np.empty(values.shape[1:]), np.empty(values.shape[1:])
    _kernels.moments(np.array(values, np.float64, order="C"), mean, variance)
    return mean, variance


def views(places: Mapping[str, Place], flat: np.ndarray) -> dict[str, np.ndarray]:
    return {name: place.view(flat) for name, place in places.items()}


def tower_places(tower: str, widths: np.ndarray, start: int = 0) -> Places:
    places = {}
    for name, layer in zip(layer_names(tower, len(widths) - 2), layer_places(widths.tolist(), start), strict=True):
        places[f"{name}.weight"], places[f"{name}.bias"] = layer
    return places


def noise_key(rng: np.random.Generator) -> int:
    return int(rng.integers(1 << 63))


def _orthogonal(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    count, length = sorted(shape)
    vectors = np.zeros((count, padded(length)), np.float32)
    vectors[:, :length] = standard_normal(noise_key(rng), count * length).reshape(count, length)
    _kernels.orthonormalise(vectors, padded(length))
    return vectors[:, :length] if shape[0] == count else vectors[:, :length].T
