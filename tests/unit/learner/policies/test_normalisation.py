"""Running means and variances."""

import numpy as np
import pytest
import torch

from rollmq.learner.policies.normalisation import Moments


def test_the_variance_stays_right_for_a_large_mean_with_a_tiny_spread():
    values = (1800 + np.random.default_rng(0).standard_normal((5000, 2)) * 1e-3).astype(np.float32)
    moments = Moments((2,))
    for part in np.array_split(values, 37):
        moments.update(part)
    np.testing.assert_allclose(moments.variance, values.astype(np.float64).var(0), rtol=1e-6)
    assert moments(torch.from_numpy(values)).std().item() == pytest.approx(1, abs=0.02)
