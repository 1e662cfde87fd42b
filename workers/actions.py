"""From a policy's parameters to actions, in NumPy.

A row's result must not depend on the rows beside it, so every transcendental function runs on a contiguous
float64 copy: NumPy may choose other kernels for other strides.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.graphs import Network
from rollmq.schemas.heads import Head, heads, ranges
from rollmq.schemas.rows import Layouts
from rollmq.schemas.spaces import Arrays

_HALF_LOG_TAU = 0.5 * math.log(math.tau)
_ALMOST_ONE = 1 - 1e-7  # in float32 a squashed action can reach its bound


def _wide(columns: np.ndarray) -> np.ndarray:
    return np.array(columns, np.float64, order="C")


def steered(params: np.ndarray, mask: np.ndarray | None, network: Network | None, deterministic: bool) -> np.ndarray:
    """A network's output under the mask, and where it is Q-values, under exploration."""
    if mask is not None:
        params = np.where(mask, params, np.float32(-np.inf))
    if network and (epsilon := network.info.epsilon) is not None:
        return epsilon_greedy(params, 0.0 if deterministic else epsilon)
    return params


def epsilon_greedy(values: np.ndarray, epsilon: float) -> np.ndarray:
    """Logits, from Q-values in which a masked action has minus infinity."""
    if np.isnan(values).any():
        raise Error("the policy returned NaN or infinity")
    allowed = values > -np.inf
    chances = allowed * (epsilon / np.maximum(allowed.sum(1, keepdims=True), 1))
    chances[np.arange(len(values)), values.argmax(1)] += 1 - epsilon
    with np.errstate(divide="ignore"):
        return np.log(chances).astype(np.float32)


class Actions:
    """With `random`, the parameters are all zero and a bounded Box is sampled uniformly.

    `squash` is a flag for all rows, or a column with one for each.
    """

    def __init__(self, layouts: Layouts) -> None:
        self._heads = heads(layouts.action)
        self._choices = [[] if head.leaf.kind in ("box", "multi_binary") else head.choices for head in self._heads]
        self._ranges = {head.start: ranges(head.leaf) for head in self._heads if head.leaf.kind == "box"}
        self._env = layouts.env_action
        self._categorical = all(self._choices)
        first = layouts.action.leaves[0]
        self._one_choice = layouts.action.space.kind == "discrete" and first.low == 0 and first.dtype == np.int64
        self.width = self._heads[-1].stop

    def noise(self, uniforms: np.ndarray, random: bool = False) -> np.ndarray:
        """Gumbel, logistic or normal noise, in the columns of the parameters that it disturbs."""
        if self._categorical:
            return -np.log(-np.log(uniforms))
        noise = np.zeros(uniforms.shape)
        for head in self._heads:
            first = slice(head.start, head.start + head.leaf.size if head.leaf.kind == "box" else head.stop)
            u = _wide(uniforms[..., first])
            if head.leaf.kind == "box":
                angle = math.tau * _wide(uniforms[..., first.stop : head.stop])
                value = np.sqrt(-2 * np.log(u)) * np.cos(angle)
                if random:
                    bounded, middle, half = self._ranges[head.start]
                    value = np.where(bounded, middle + (2 * u - 1) * half, value)
            else:
                value = np.log(u / (1 - u)) if head.leaf.kind == "multi_binary" else -np.log(-np.log(u))
            noise[..., first] = value
        return noise

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: Any = False) -> Arrays:
        """Noise of zero gives the most likely action."""
        if self._one_choice:
            return [(params + noise).argmax(1)]
        result = []
        for head, choices in zip(self._heads, self._choices, strict=True):
            leaf = head.leaf
            if leaf.kind == "box":
                mean, log_std = _gaussian(head, params)
                value = mean + np.exp(log_std) * noise[:, head.start : head.start + leaf.size]
                if not abs(np.add.reduce(value, None)) < 3e38:  # a NaN must never reach a simulator
                    raise Error("the policy returned NaN or infinity")
                if squash is not False:
                    _, middle, half = self._ranges[head.start]
                    value = np.where(squash, middle + half * np.tanh(value), value)
            elif leaf.kind == "multi_binary":
                value = params[:, head.start : head.stop] + noise[:, head.start : head.stop] > 0
            elif leaf.kind == "discrete":
                value = (params[:, choices[0]] + noise[:, choices[0]]).argmax(1) + leaf.low
            else:
                picks = [(params[:, choice] + noise[:, choice]).argmax(1) for choice in choices]
                value = np.stack(picks, 1) + leaf.low.ravel()
            result.append(value.astype(leaf.dtype, copy=False).reshape(-1, *leaf.shape))
        return result

    def logp(self, params: np.ndarray, actions: Arrays, random: bool = False, squash: Any = False) -> np.ndarray:
        total = np.zeros(len(params))
        for head, choices, action in zip(self._heads, self._choices, actions, strict=True):
            value = action.reshape(len(params), -1)
            if head.leaf.kind == "box":
                mean, log_std = _gaussian(head, params)
                (bounded, middle, half), stretch = self._ranges[head.start], np.zeros(())
                if squash is not False:
                    unit = np.clip((value - middle) / half, -_ALMOST_ONE, _ALMOST_ONE)
                    value = np.where(squash, np.arctanh(unit), value)
                    stretch = np.where(squash, np.log(half * (1 - np.square(unit))), 0)
                terms = -0.5 * np.square((value - mean) * np.exp(-log_std)) - log_std - _HALF_LOG_TAU - stretch
                if random:
                    terms = np.where(bounded, -np.log(2 * half), terms)
                total += terms.sum(1)
            elif head.leaf.kind == "multi_binary":
                logits = _wide(params[:, head.start : head.stop])
                total -= np.logaddexp(0, np.where(value, -logits, logits)).sum(1)
            for choice, picked in zip(choices, (value - head.leaf.low.ravel()).T if choices else (), strict=True):
                logits = _wide(params[:, choice])
                logits -= _wide(logits.T).max(0)[:, None]  # far quicker than along short rows
                places = np.arange(0, logits.size, logits.shape[1]) + picked.astype(np.intp, copy=False)
                total += logits.take(places) - np.log(np.exp(logits).sum(1))
        return total.astype(np.float32)

    def blocked(self, masks: np.ndarray) -> np.ndarray:
        """Which of these masks leave some choice without an action."""
        return ~np.all([masks[:, choice].any(1) for choices in self._choices for choice in choices], axis=0)

    def for_env(self, actions: Arrays) -> Arrays:
        """Copies, within the space's bounds and of its dtypes."""
        if self._one_choice:
            return [actions[0].copy()]
        result = []
        for leaf, values in zip(self._env.leaves, actions, strict=True):
            if leaf.kind == "box":
                whole = values if leaf.dtype.kind == "f" else values.round()
                values = np.minimum(np.maximum(whole, leaf.low), leaf.high)
            result.append(values.astype(leaf.dtype))
        return result

    def each_for_env(self, actions: Arrays) -> Iterable[Any]:
        return actions[0].flat if self._one_choice else self.one_by_one(self.for_env(actions))

    def one_by_one(self, actions: Arrays) -> list[Any]:
        """A value of the action space for each row."""
        if self._one_choice:
            return list(actions[0].flat)
        columns: list[Any] = []
        for leaf, values in zip(self._env.leaves, actions, strict=True):
            scalar_box = leaf.kind == "box" and not leaf.shape
            columns.append([np.asarray(value) for value in values] if scalar_box else list(values))
        if not self._env.space.children:
            return columns[0]
        return [self._env.nest(parts) for parts in zip(*columns, strict=True)]


def _gaussian(head: Head, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    middle = head.start + head.leaf.size
    return params[:, head.start : middle], _wide(params[:, middle : head.stop])
