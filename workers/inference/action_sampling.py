"""From a policy's parameters and noise to actions and their log-probabilities. Arrays go in and arrays come out.

A row's result must not depend on the rows beside it, so every transcendental function runs on a contiguous
float64 copy: NumPy may choose other kernels for other strides.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.spaces.heads import BernoulliHead, CategoricalHead, GaussianHead, Head
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.spaces.leaves import Leaf
from rollmq.workers.inference.noise import uniforms as slot_uniforms

NOT_FINITE = "the policy returned NaN or infinity"
_HALF_LOG_TAU = 0.5 * math.log(math.tau)
_ALMOST_ONE = 1 - 1e-7  # in float32 a squashed action can reach its bound

Squash = bool | np.ndarray  # whether a Gaussian's sample goes through tanh: for all rows, or a column with a flag each


class ActionSampler:
    """Samples every head of an action space. With `random`, the parameters are zero and a bounded Box is uniform."""

    log: Callable[[np.ndarray], np.ndarray] = np.log

    def __init__(self, actions: Layout) -> None:
        self.width = actions.params_width
        self._heads = [_SAMPLERS[type(head)](head) for head in actions.heads]
        self._all_categorical = bool(actions.mask_width)
        first, *others = actions.leaves
        # The most common action space needs none of the offsets, casts and reshapes.
        self._one_index = first.categorical and not (others or first.shape or first.low) and first.dtype == np.int64

    def noise(self, uniforms: np.ndarray, random: bool = False) -> np.ndarray:
        """Gumbel, logistic or normal noise, in the columns of the parameters that it disturbs."""
        if self._all_categorical:
            return _gumbel(uniforms)
        noise = np.zeros(uniforms.shape)
        for head in self._heads:
            head.fill_noise(noise, uniforms, random)
        return noise

    def slot_noise(self, keys: np.ndarray, steps: np.ndarray, random: bool) -> np.ndarray:
        """The same, as a function of each row's key and step."""
        return self.noise(slot_uniforms(keys, steps, self.width), random)

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: Squash = False) -> Arrays:
        """Noise of zero gives the most likely action."""
        if self._one_index:
            return [(params + noise).argmax(1)]
        return [
            head.sample(params, noise, squash).astype(head.leaf.dtype, copy=False).reshape(-1, *head.leaf.shape)
            for head in self._heads
        ]

    def logp(self, params: np.ndarray, actions: Arrays, random: bool = False, squash: Squash = False) -> np.ndarray:
        total = np.zeros(len(params))
        for head, action in zip(self._heads, actions, strict=True):
            for term in head.logp_terms(params, action.reshape(len(params), -1), random, squash):
                total += term
        return total.astype(np.float32)

    @staticmethod
    def surely_finite(params: np.ndarray, /) -> bool:
        return math.isfinite(np.vdot(params, params))  # the quickest test that never warns of an overflow

    def are_valid(self, params: np.ndarray) -> bool:
        """Whether every row describes a distribution. A logit of minus infinity only rules its action out."""
        return all(head.are_valid(params) for head in self._heads)


def epsilon_greedy(values: np.ndarray, epsilon: float, log: Callable[[np.ndarray], np.ndarray] = np.log) -> np.ndarray:
    """Logits, from Q-values in which a masked action has minus infinity."""
    allowed = values > -np.inf
    chances = allowed * (epsilon / np.maximum(allowed.sum(1, keepdims=True), 1))
    chances[np.arange(len(values)), values.argmax(1)] += 1 - epsilon
    with np.errstate(divide="ignore"):
        return log(chances).astype(np.float32)


class _HeadSampler(Protocol):
    leaf: Leaf

    def fill_noise(self, noise: np.ndarray, uniforms: np.ndarray, random: bool) -> None: ...

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: Squash) -> np.ndarray: ...

    def logp_terms(self, params: np.ndarray, action: np.ndarray, random: bool, squash: Squash) -> Arrays: ...

    def are_valid(self, params: np.ndarray) -> bool: ...


class GaussianSampler:
    def __init__(self, head: GaussianHead) -> None:
        self.leaf, self._head = head.leaf, head
        (low, high), bounded = head.bounds, head.ranges[0]
        # Random and squashed actions are spread over these ranges, which for a locked entry are one point.
        self._in_range = bounded | head.locked
        self._middle, self._half = head.spans
        # Other random actions are standard normal, unless a bound would clip most of those.
        away = (low > 0) | (high < 0)
        self._random_mean, self._random_std = np.where(away, head.initial[0], 0), np.where(away, head.initial[1], 1)

    def fill_noise(self, noise: np.ndarray, uniforms: np.ndarray, random: bool) -> None:
        head = self._head
        first, second = _float64(uniforms[..., head.means]), _float64(uniforms[..., head.log_stds])
        values = np.sqrt(-2 * np.log(first)) * np.cos(math.tau * second)  # Box and Muller's transform
        noise[..., head.means] = self.random_actions(first, values) if random else values

    def random_actions(self, uniforms: np.ndarray, normals: np.ndarray) -> np.ndarray:
        within_range = self._middle + (2 * uniforms - 1) * self._half
        return np.where(self._in_range, within_range, self._random_mean + self._random_std * normals)

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: Squash) -> np.ndarray:
        head = self._head
        values = params[:, head.means] + np.exp(_float64(params[:, head.log_stds])) * noise[:, head.means]
        if not abs(np.add.reduce(values, None)) < 3e38:  # finite parameters can still give more than a float32 holds
            raise Error(NOT_FINITE)
        if squash is not False:
            values = np.where(squash, self._middle + self._half * np.tanh(values), values)
        return values

    def logp_terms(self, params: np.ndarray, action: np.ndarray, random: bool, squash: Squash) -> Arrays:
        mean, log_std = params[:, self._head.means], _float64(params[:, self._head.log_stds])
        bounded, middle, half = self._head.ranges
        log_jacobian = np.zeros(())
        if random:
            mean, log_std = self._random_mean, np.log(self._random_std)
        if squash is not False:
            unit = np.clip((action - middle) / half, -_ALMOST_ONE, _ALMOST_ONE)
            action = np.where(squash, np.arctanh(unit), action)
            log_jacobian = np.where(squash, np.log(half * (1 - np.square(unit))), 0)
        terms = -0.5 * np.square((action - mean) * np.exp(-log_std)) - log_std - _HALF_LOG_TAU - log_jacobian
        if random:
            terms = np.where(bounded, -np.log(2 * half), terms)
        if random or squash is not False:
            terms = np.where(self._head.locked & (random | squash), 0, terms)  # its one value is certain
        return [terms.sum(1)]

    def are_valid(self, params: np.ndarray) -> bool:
        return bool(np.isfinite(params[:, self._head.columns]).all())


class CategoricalSampler:
    def __init__(self, head: CategoricalHead) -> None:
        self.leaf, self._head = head.leaf, head
        self._lowest = head.leaf.low.ravel()

    def fill_noise(self, noise: np.ndarray, uniforms: np.ndarray, random: bool) -> None:
        noise[..., self._head.columns] = _gumbel(_float64(uniforms[..., self._head.columns]))

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: Squash) -> np.ndarray:
        indices = [(params[:, choice] + noise[:, choice]).argmax(1) for choice in self._head.choices]
        return np.stack(indices, 1) + self._lowest

    def logp_terms(self, params: np.ndarray, action: np.ndarray, random: bool, squash: Squash) -> Arrays:
        terms = []
        for choice, chosen in zip(self._head.choices, (action - self._lowest).T, strict=True):
            logits = _float64(params[:, choice])
            logits -= _float64(logits.T).max(0)[:, None]  # far quicker than along short rows
            flat_indices = np.arange(0, logits.size, logits.shape[1]) + chosen.astype(np.intp, copy=False)
            terms.append(logits.take(flat_indices) - np.log(np.exp(logits).sum(1)))
        return terms

    def are_valid(self, params: np.ndarray) -> bool:
        return all(np.isfinite(params[:, choice].max(1)).all() for choice in self._head.choices)


class BernoulliSampler:
    def __init__(self, head: BernoulliHead) -> None:
        self.leaf, self._columns = head.leaf, head.columns

    def fill_noise(self, noise: np.ndarray, uniforms: np.ndarray, random: bool) -> None:
        chances = _float64(uniforms[..., self._columns])
        noise[..., self._columns] = np.log(chances / (1 - chances))

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: Squash) -> np.ndarray:
        return params[:, self._columns] + noise[:, self._columns] > 0

    def logp_terms(self, params: np.ndarray, action: np.ndarray, random: bool, squash: Squash) -> Arrays:
        logits = _float64(params[:, self._columns])
        return [-np.logaddexp(0, np.where(action, -logits, logits)).sum(1)]

    def are_valid(self, params: np.ndarray) -> bool:
        return not np.isnan(params[:, self._columns]).any()


_SAMPLERS: dict[type[Head], Callable[[Any], _HeadSampler]] = {
    GaussianHead: GaussianSampler,
    CategoricalHead: CategoricalSampler,
    BernoulliHead: BernoulliSampler,
}


def _gumbel(uniforms: np.ndarray) -> np.ndarray:
    return -np.log(-np.log(uniforms))


def _float64(columns: np.ndarray) -> np.ndarray:
    return np.array(columns, np.float64, order="C")
