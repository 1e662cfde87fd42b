"""Envs for `rollmq.VectorEnv` and `rollmq.SB3VecEnv`, with what makes those hard to keep exact."""

import itertools
import os
import threading

import gymnasium
import numpy as np
from gymnasium import spaces


class Drift(gymnasium.Env):
    """Random at each step and reset. It has nested infos, options, settings that last, and an array that it reuses."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space = spaces.Dict(place=spaces.Box(-99, 99, (2,)), phase=spaces.Discrete(3, start=1))
    action_space = spaces.Discrete(3)

    def __init__(self, render_mode="rgb_array", reuses=False):
        self.render_mode, self.gain, self.wind, self.lock = render_mode, 1.0, 0.0, threading.Lock()
        self._reuses, self._place, self._t = reuses, np.zeros(2, np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wind = (options or {}).get("wind", self.wind)
        self._place[:], self._t = self.np_random.normal(size=2), 0
        return self._obs(), {"start": self._place.copy()}

    def step(self, action):
        if action not in self.action_space:
            raise ValueError(f"no such action: {action}")
        self._t += 1
        self._place[:] += self.gain * (action - 1) + self.wind + self.np_random.normal(size=2)
        info = {"t": self._t, "more": {"side": "left" if self._place[0] < 0 else "right", "pair": (1, np.float32(2))}}
        return self._obs(), float(self._place[0]) / 3, bool(abs(self._place[0]) > 4), self._t >= 9, info

    def _obs(self):
        return {"place": self._place if self._reuses else self._place.copy(), "phase": 1 + self._t % 3}

    def render(self):
        return np.full((4, 6, 3), self._t, np.uint8)

    def strengthen(self, by, *, times=1):
        self.gain = self.gain + by * times

    def action_masks(self):
        return np.arange(3) != self._t % 3


class OwnGenerator(Drift):
    """Like Atari, it has a generator besides `np_random`, which only a seed sets."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self._own = np.random.default_rng(seed)
        self.wind = self._own.normal() / 9
        return super().reset(seed=seed)


class IgnoresSeed(Drift):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Unrepeatable(Drift):
    def step(self, action):
        self.wind = os.urandom(1)[0] / 999
        return super().step(action)


class Curriculum(Drift):
    def __init__(self):
        super().__init__()
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.gain = 1.0 if self.episodes < 150 else 2.0
        return super().reset(seed=seed)


class LockInInfo(Drift):
    def step(self, action):
        *rest, info = super().step(action)
        info["more"]["lock"] = self.lock
        return *rest, info


def raising_once():
    """A factory of envs, of which one raises at the twentieth step of them all."""
    steps = itertools.count(1)

    class Raising(Drift):
        def step(self, action):
            result = super().step(action)
            if next(steps) == 20:
                raise OSError("the simulator hung up")
            return result

    return Raising


class Reach(gymnasium.Env):
    """A goal-conditioned env, for hindsight replay."""

    _line = spaces.Box(-9, 9, (1,))
    observation_space = spaces.Dict(observation=_line, achieved_goal=_line, desired_goal=_line)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place, self._goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        self._t = 0
        return self._obs(), {}

    def step(self, action):
        self._place, self._t = self._place + action / 2, self._t + 1
        return self._obs(), float(self.compute_reward(self._place, self._goal, {})), False, self._t >= 5, {"t": self._t}

    def _obs(self):
        return {"observation": self._place, "achieved_goal": self._place, "desired_goal": self._goal}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)
