"""Envs that show in their observations which task they were given."""

import gymnasium as gym
import numpy as np


class Echo(gym.Env):
    """Observes (goal by `options`, goal by `set_task` at that reset, t). Each step pays the goal, plus the action."""

    observation_space = gym.spaces.Box(-1e6, 1e6, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)
    told = 0

    def __init__(self, pay_for_action=0.0):
        self.pay_for_action = pay_for_action

    def set_task(self, task):
        if task["goal"] < 0:
            raise ValueError("a goal cannot be negative")
        self.told = task["goal"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.t, self.told_at_reset = {"goal": 0, "length": 10} | (options or {}), 0, self.told
        self.length = self.np_random.choice(np.ravel(self.task["length"]))
        return self.observe(), {}

    def observe(self):
        return np.array([self.task["goal"], self.told_at_reset, self.t], np.float32)

    def step(self, action):
        if self.task.get("explode"):
            raise RuntimeError("this task explodes")
        self.t += 1
        return self.observe(), self.task["goal"] + self.pay_for_action * action, bool(self.t >= self.length), False, {}


def draw(rng):
    return [{"goal": goal} for goal in rng.integers(1, 1000, 2).tolist()]


class Bandit(gym.Env):
    """One step, in which only the task's arm pays. No policy that cannot adapt earns more than 0.5 over both arms."""

    observation_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.arm = options["arm"]
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action == self.arm), True, False, {}


def goals(*values, **more):
    return [{"goal": value, **more} for value in values]
