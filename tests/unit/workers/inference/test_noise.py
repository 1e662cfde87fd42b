"""The random numbers from which actions are drawn."""

import numpy as np
import pytest

from rollmq.workers.inference.noise import episode_seed, uniforms


def test_noise_is_splitmix64():
    # The generator's published first outputs for the seed 0.
    got = uniforms(np.array([1], np.uint64), np.array([0], np.uint64), 2)[0]
    assert got == pytest.approx([0xE220A8397B1DCDAF / 2**64, 0x6E789E6AA1B965F4 / 2**64], abs=1e-15)
    assert (
        len({episode_seed(seed, slot, episode) for seed in range(9) for slot in range(9) for episode in range(9)})
        == 729
    )
