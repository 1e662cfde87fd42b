"""The kernels' noise, actions and log-probabilities against NumPy's."""

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.schemas.spaces.gymnasium_spaces import action_layout
from rollmq.workers.inference.action_sampling import ActionSampler
from support.envs.single_agent import NESTED
from support.native import kernels_or_skip

kernels_or_skip()

from rollmq.workers.inference.native_sampling import NativeSampler  # noqa: E402

SPACES = [
    spaces.Discrete(7),
    spaces.MultiDiscrete([[2, 1], [40, 3]], np.int16, start=[[-3, 0], [1, 9]]),
    spaces.MultiBinary((2, 3)),
    spaces.Box(np.float32([15, -1, 4]), np.float32([30, 1, 4])),
    spaces.Box(np.float64([-np.inf, 5]), np.inf, dtype=np.float64),
    NESTED,
]


@pytest.mark.parametrize("mode", ["plain", "squashed", "some squashed", "random"])
@pytest.mark.parametrize("seed", range(len(SPACES)))
def test_they_are_numpys_and_a_row_does_not_depend_on_its_batch(seed, mode):
    rng, layout, random = np.random.default_rng(seed), action_layout(SPACES[seed]).as_sampled(), mode == "random"
    ours, reference, rows = NativeSampler(layout), ActionSampler(layout), int(rng.integers(100, 200))
    keys, steps = rng.integers(1 << 64, size=(2, rows), dtype=np.uint64)
    params = rng.standard_normal((rows, layout.params_width), np.float32) * np.float32(0 if random else 0.4)
    if layout.mask_width:
        params[::2, 1] = -np.inf
    squash = rng.random((rows, 1)) < 0.5 if mode == "some squashed" else mode == "squashed"

    noise = ours.slot_noise(keys, steps, random)
    np.testing.assert_allclose(noise, reference.slot_noise(keys, steps, random), 1e-4, 1e-3)
    actions = ours.sample(params, noise, squash)
    for found, wanted in zip(actions, reference.sample(params, noise, squash), strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)
    logp = ours.logp(params, actions, False, squash)
    if not random:
        errors = np.abs(logp - reference.logp(params, actions, False, squash))
        # Next to a bound, a squashed action's last bit decides its density.
        assert np.quantile(errors, 0.95 if np.any(squash) else 1) < 1e-4 and errors.max() < 0.1

    own_squash = squash if isinstance(squash, bool) else squash[5:6]
    alone = ours.sample(params[5:6], ours.slot_noise(keys[5:6], steps[5:6], random), own_squash)
    assert [leaf.tobytes() for leaf in alone] == [leaf[5:6].tobytes() for leaf in actions]
    assert ours.logp(params[5:6], alone, False, own_squash) == logp[5]


def test_a_sample_beyond_float32_is_an_error():
    sampler = NativeSampler(action_layout(spaces.Box(-1, 1, (1,))))
    with pytest.raises(rollmq.Error, match="NaN or infinity"):
        sampler.sample(np.float32([[0, 0], [0, 100]]), np.ones((2, 2), np.float32))
