"""Gymnasium's spaces, to their descriptions and back."""

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.schemas.spaces.gymnasium_spaces import describe, to_gym
from rollmq.schemas.spaces.layout import layout
from support.envs.single_agent import NESTED

SUPPORTED = [
    spaces.Box(-np.inf, np.inf, (3,), np.float32),
    spaces.Box(np.array([0, 1]), np.array([5, 9]), dtype=np.int16),
    spaces.Box(0, 255, (4, 5, 3), np.uint8),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiBinary(3),
    spaces.Dict({1: spaces.Discrete(2), 2: spaces.Discrete(3)}),
    NESTED,
]


@pytest.mark.parametrize("space", SUPPORTED, ids=str)
def test_a_space_and_its_values_survive_the_trip(space):
    described = describe(space, "obs")
    assert to_gym(described) == space
    space.seed(0)
    value, flat = space.sample(), layout(described, "obs")
    np.testing.assert_equal(flat.nest(flat.flatten(value)), value)


def test_the_sequence_of_dict_keys_is_kept():
    assert list(to_gym(describe(NESTED, "obs"))) == ["move", "pick", "more", "deep"]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
)
def test_other_spaces_are_named_with_their_place(space):
    with pytest.raises(rollmq.Error, match=rf"obs\['a'\]\[1\] is a .*{type(space).__name__}"):
        describe(spaces.Dict({"a": spaces.Tuple([spaces.Discrete(2), space])}), "obs")


def test_limits():
    deep = spaces.Discrete(2)
    for _ in range(17):
        deep = spaces.Tuple([deep])
    for space, message in [
        (deep, "16 deep"),
        (spaces.Dict({}), "empty"),
        (spaces.Box(0, 1, (0,)), "entries"),
        (spaces.Box(0, 1, (5_000_000,)), "the limit is 16,777,216"),
    ]:
        with pytest.raises(rollmq.Error, match=message):
            describe(space, "obs")
