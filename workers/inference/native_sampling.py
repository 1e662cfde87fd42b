"""Sampling with the compiled kernels, whose bits are the same on every CPU. `ActionSampler` is their reference."""

import numpy as np

from rollmq.native._kernels import all_finite
from rollmq.native.distribution import distribution_of, log
from rollmq.schemas.errors import Error
from rollmq.schemas.spaces.heads import GaussianHead
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.workers.inference.action_sampling import NOT_FINITE, ActionSampler, GaussianSampler, Squash
from rollmq.workers.inference.noise import uniforms


class NativeSampler(ActionSampler):
    log, surely_finite = staticmethod(log), staticmethod(all_finite)

    def __init__(self, actions: Layout) -> None:
        super().__init__(actions)
        self._distribution = distribution_of(actions)
        self._gaussians = [head for head in actions.heads if isinstance(head, GaussianHead)]

    def slot_noise(self, keys: np.ndarray, steps: np.ndarray, random: bool) -> np.ndarray:
        noise = self._distribution.noise(keys, steps)
        for head in self._gaussians if random else ():
            own_uniforms = uniforms(keys, steps, self.width)[:, head.means]
            noise[:, head.means] = GaussianSampler(head).random_actions(own_uniforms, noise[:, head.means])
        return noise

    def sample(self, params: np.ndarray, noise: np.ndarray, squash: Squash = False) -> Arrays:
        if (actions := self._distribution.sample(params, noise, _flags(squash, len(params)))) is None:
            raise Error(NOT_FINITE)
        return [actions.ravel().astype(np.int64)] if self._one_index else self._distribution.to_leaves(actions)

    def logp(self, params: np.ndarray, actions: Arrays, random: bool = False, squash: Squash = False) -> np.ndarray:
        if random:  # only a Sampler that has opponents and no policy of its own
            return super().logp(params, actions, random, squash)
        return self._distribution.logp(params, self._distribution.from_leaves(actions), _flags(squash, len(params)))


def _flags(squash: Squash, rows: int) -> np.ndarray | None:
    return None if squash is False else np.full((rows, 1), squash, np.bool_)
