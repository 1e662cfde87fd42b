"""Spaces as JSON."""

import json

import gymnasium.spaces as gym
import numpy as np

from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe, to_gym
from rollmq.schemas.spaces.spaces_file import read_spaces, write_spaces
from support.external import PAIR


def test_spaces_come_back_from_their_json():
    obs = gym.Dict(
        a=gym.Box(np.float32([-np.inf, 0.1]), np.float32([1, np.inf])),
        b=gym.Tuple([gym.Box(0, 255, (2, 2), np.uint8), gym.MultiBinary([2, 3]), gym.Box(-1, 1, (), np.float64)]),
    )
    action = gym.Tuple([gym.Discrete(3, start=-1), gym.MultiDiscrete([2, 3], start=[1, 1]), gym.MultiBinary(2)])
    spaces = EnvSpaces({"p": Spaces(describe(obs, "obs"), describe(action, "action"))}, True)
    assert read_spaces(json.loads(json.dumps(write_spaces(spaces), allow_nan=False))) == spaces
    written = read_spaces(PAIR | {"observation": {"type": "Box", "low": [0, None], "high": 2}})
    assert to_gym(written.policies["default"].observation) == gym.Box(np.float32([0, -np.inf]), np.float32([2, 2]))
