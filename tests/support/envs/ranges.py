"""Envs whose actions are far from the range of -1 to 1."""

import gymnasium as gym
import numpy as np


class Thermostat(gym.Env):
    """The best action is 25.5."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Box(15, 30, (1,), np.float32)

    def set_task(self, task):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        assert action in self.action_space
        return np.zeros(1, np.float32), -abs(float(action[0]) - 25.5), True, False, {}


class Locked(Thermostat):
    action_space = gym.spaces.Box(np.float32([-1, 0, 5]), np.float32([1, 0, 5]))
