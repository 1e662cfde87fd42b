"""Runs a policy that is an MLP with the kernels."""

import functools
from time import perf_counter

import numpy as np

from rollmq.native import _kernels
from rollmq.native.features import features
from rollmq.native.mlp import CACHE_LINE, aligned_zeros, forward, mlp_size
from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import MlpPolicy, Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.layout import Arrays

_layouts_of = functools.lru_cache(64)(PolicyLayouts)


class NativeNetwork(Network):
    native = True

    def __init__(self, policy: MlpPolicy) -> None:
        super().__init__(policy.info)
        layouts, widths = _layouts_of(policy.info.spaces), policy.widths
        if problem := _misfit(policy, layouts):
            raise Error(f"the policy is damaged: {problem}")
        self._obs, self._widths, self._relu = layouts.obs, np.array(widths, np.int32), policy.relu
        self._normaliser = np.frombuffer(policy.normaliser, "<f8").reshape(3, -1).astype(np.float64)
        self._units = np.frombuffer(policy.units, "<f4").astype(np.float32)
        self._weights = given = np.frombuffer(policy.weights, "<f4")
        if given.__array_interface__["data"][0] % CACHE_LINE or not (given.dtype.isnative and given.flags.writeable):
            self._weights = aligned_zeros(len(given))
            self._weights[:] = given

    def run(self, inputs: Arrays) -> Arrays:
        started = perf_counter()
        params = self.from_features(features(self._obs, self._normaliser, inputs))
        self.seconds += perf_counter() - started
        return [params]

    def from_features(self, normalised: np.ndarray) -> np.ndarray:
        return forward(self._widths, self._relu, self._weights, normalised, self._units)


def _misfit(policy: MlpPolicy, layouts: PolicyLayouts) -> str:
    """It may have come over a network."""
    widths, ends = policy.widths, (layouts.obs.feature_width, layouts.action.params_width)
    if not 2 <= len(widths) <= _kernels.MAX_LAYERS + 1 or not 0 < min(widths) <= max(widths) <= _kernels.MAX_WIDTH:
        return "the number or the widths of its layers are out of range"
    if (widths[0], widths[-1]) != ends or policy.info.state:
        return "its layers do not fit its spaces"
    sizes = len(policy.normaliser), policy.weights.nbytes, len(policy.units)  # msgspec 0.19's views have a wrong `len`
    return "" if sizes == (24 * ends[0], 4 * mlp_size(widths), 16 * ends[1]) else "its arrays do not fit its layers"
