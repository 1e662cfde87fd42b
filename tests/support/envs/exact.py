"""An env that only adds and multiplies, and so gives the same bits on every CPU; and native runs on it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTIONS = {
    "nested": spaces.Dict(push=spaces.Box(-5, 40, (2,)), gear=spaces.Discrete(3), brakes=spaces.MultiBinary(2)),
    "choice": spaces.Discrete(3),
    "box": spaces.Box(-5, 40, (2,)),
}


class Drift(gym.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, actions):
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed = self.np_random.random(2).tolist()
        return np.float32([self.place, self.speed]), {}

    def step(self, action):
        for index, value in enumerate(spaces.flatten(self.action_space, action).tolist()):
            self.speed += (index - 0.75) * value / 64
        self.place += self.speed / 8
        return np.float32([self.place, self.speed]), -self.place * self.place, abs(self.place) > 3, False, {}


_SMALL = {"envs": 4, "horizon": 16, "iterations": 6, "engine": "native"}
_REPLAY = {
    "warmup": 64,
    "hidden": [20, 9],
    "minibatch": 50,
    "updates_per_step": 0.2,
    "n_step": 3,
    "normalise_obs": True,
}
# Each with the start of its `weights_sha256`. Stored runs resume to their own weights only while these stay the same.
RUNS = {
    "ppo": (
        _SMALL | {"env_args": {"actions": "nested"}, "lag": 1, "set": {"minibatch": 32, "hidden": [20, 9]}},
        "b72147d9ab046f30",
    ),
    "dqn": (_SMALL | {"env_args": {"actions": "choice"}, "algo": "dqn", "set": _REPLAY}, "1a9344a5848f7d6c"),
    "sac": (_SMALL | {"env_args": {"actions": "box"}, "algo": "sac", "set": _REPLAY}, "225620a8b8632a5d"),
}
