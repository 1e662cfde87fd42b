"""From a network's outputs to actions and their logp."""

import math

import numpy as np
import pytest
from gymnasium import spaces

from rollmq.schemas.spaces.gymnasium_spaces import action_layout
from rollmq.workers.inference.action_sampling import ActionSampler
from rollmq.workers.inference.noise import uniforms
from support.envs.single_agent import NESTED


def actions_for(space):
    return ActionSampler(action_layout(space).as_sampled())


def draw(space, row, count=40_000):
    actions = actions_for(space)
    noise = actions.noise(uniforms(np.full(count, 7, np.uint64), np.arange(count, dtype=np.uint64), actions.width))
    return actions.sample(np.tile(np.float32(row), (count, 1)), noise)[0]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint64])
def test_choices_of_any_whole_dtype_are_sampled_and_scored(dtype):
    actions, params = actions_for(spaces.MultiDiscrete([2, 3], dtype, start=[4, 0])), np.float32([[0, 0, 0, 0, 50]])
    (chosen,) = actions.sample(params, np.zeros((1, 5)))
    assert chosen.dtype == dtype and chosen.tolist() == [[4, 2]]
    assert actions.logp(params, [chosen]) == pytest.approx([math.log(0.5)])


def test_samples_follow_their_parameters():
    indices = draw(spaces.Discrete(3), np.log([0.1, 0.3, 0.6]))
    assert np.bincount(indices) / len(indices) == pytest.approx([0.1, 0.3, 0.6], abs=0.01)
    assert draw(spaces.MultiBinary(2), [0, math.log(4)]).mean(0) == pytest.approx([0.5, 0.8], abs=0.01)
    normal = draw(spaces.Box(-9, 9, (2,)), [1, -2, 0, math.log(0.5)])
    assert [*normal.mean(0), *normal.std(0)] == pytest.approx([1, -2, 1, 0.5], abs=0.02)
    assert abs(np.corrcoef(normal.T)[0, 1]) < 0.02


def test_a_rows_action_and_logp_do_not_depend_on_its_company():
    actions, rng = actions_for(NESTED), np.random.default_rng(0)
    params, numbers = rng.standard_normal((67, actions.width), np.float32), rng.random((67, actions.width))

    def run(rows):
        chosen = actions.sample(params[rows], actions.noise(numbers[rows]))
        return [*chosen, actions.logp(params[rows], chosen)]

    whole = run(slice(None))
    for rows in [slice(start, start + size) for size in (1, 2, 3, 8, 17) for start in range(0, 50, 3)]:
        assert [part.tobytes() for part in run(rows)] == [part[rows].tobytes() for part in whole]
