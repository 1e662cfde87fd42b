"""The one place where actions are chosen."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary

from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import GraphInfo, Network
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.inference.policy_runner import PolicyRunner


class Scaling(Network):
    """Its parameters are its observation, times a factor."""

    def __init__(self, spaces, factor):
        super().__init__(GraphInfo(1, spaces))
        self.factor = np.float32(factor)

    def run(self, inputs):
        return [inputs[0] * self.factor]


def choose(action_space, params, factors=(1,), **options):
    spaces = describe_both(Box(-np.inf, np.inf, (2,)), action_space)
    runner = PolicyRunner(PolicyLayouts(spaces), [Scaling(spaces, factor) for factor in factors])
    return runner.choose([np.float32(params)], np.zeros((len(params), 2)), True, **options).actions[0].tolist()


@pytest.mark.parametrize("space", [Discrete(2), MultiBinary(2), Box(-1, 1, (1,))])
def test_nan_gives_no_action_of_any_kind(space):
    assert len(choose(space, [[0, 1], [1, 0]])) == 2
    with pytest.raises(Error, match="NaN or infinity"):
        choose(space, [[0, 1], [np.nan, 0]])


def test_a_logit_of_minus_infinity_forbids_its_action_but_one_must_be_left():
    assert choose(Discrete(2), [[-np.inf, -5], [-5, -np.inf]]) == [1, 0]
    with pytest.raises(Error, match="NaN or infinity"):
        choose(Discrete(2), [[-np.inf, -np.inf]])


def test_large_finite_parameters_are_valid():
    assert choose(Discrete(2), [[-3e38, 3e38]]) == [1]


def test_a_mask_overrides_the_logits():
    assert choose(Discrete(2), [[9, 0], [9, 0]], mask=np.array([[False, True], [True, True]])) == [1, 0]


def test_each_row_is_run_by_its_own_network():
    assert choose(Discrete(2), [[1, 0]] * 3, factors=(1, -1), network_of=np.array([1, 0, 1])) == [1, 0, 1]
