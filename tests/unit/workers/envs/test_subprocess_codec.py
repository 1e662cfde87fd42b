"""Values on their way to an env's own process."""

import numpy as np
import pytest

from rollmq.workers.envs import subprocess_codec


@pytest.mark.parametrize(
    "value",
    [
        np.int64(2),
        np.float32(0.1),
        np.float64(0.1),
        np.True_,
        np.array(3),
        np.zeros((0, 2)),
        (1, [2.5, None], {3: "x"}),
    ],
)
def test_a_value_crosses_to_a_process_with_its_type(value):
    crossed = subprocess_codec.decode(subprocess_codec.encode(value))
    assert type(crossed) is type(value) and repr(crossed) == repr(value)
