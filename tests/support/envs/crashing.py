"""Envs whose failure depends on their seed, their task and every action since, so only an exact replay meets it."""

import ctypes
import itertools
import os
import time

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv


class Sturdy(gym.Env):
    observation_space = gym.spaces.Box(0, 1009, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, pay=1):
        self.pay, self.wind, self.closed = pay, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wind = (options or {}).get("wind", self.wind)
        self.t, self.state = 0, int(self.np_random.integers(1009))
        return np.float32([self.state]), {}

    def after(self, action):
        return (self.state * 31 + int(action[0] * 100) + self.wind + self.t) % 1009

    def step(self, action):
        self.t, self.state = self.t + 1, self.after(action)
        return np.float32([self.state]), float(self.pay), self.t >= 4 + self.state % 9, False, {}

    def render(self):
        return np.full((16, 16, 3), 20 * self.t, np.uint8)

    def close(self):
        self.closed = True


class Fragile(Sturdy):
    def __init__(self, where="step", how="raise", replayable=True):
        super().__init__()
        self.where, self.how, self.replayable = where, how, replayable
        if where == "build":
            raise RuntimeError("no licence")

    def dooms(self, action):
        return self.where == "step" and self.after(action) % 151 == 5

    def step(self, action):
        doomed, (obs, reward, *rest) = self.dooms(action), super().step(action)
        if doomed and self.how == "reward":
            return obs, f"state {self.state}", *rest
        return self.fail() if doomed else obs, reward, *rest

    def reset(self, **options):
        obs, info = super().reset(**options)
        return self.fail() if self.where == "reset" and self.state % 17 == 3 else obs, info

    def fail(self):
        if self.how == "segfault":
            ctypes.string_at(0)
        if self.how == "exit":
            os._exit(0)  # as Fortran's STOP does
        if self.how == "hang":
            time.sleep(600)
        if self.how == "raise":
            raise RuntimeError(f"the wing came off in state {self.state} at {self.t}, in a wind of {self.wind}")
        return np.float32([np.nan] if self.how == "nan" else [1, 2])


class Flaky(Sturdy):
    """It raises now and then, and never twice at one step."""

    calls = itertools.count(1)

    def step(self, action):
        if not next(self.calls) % 300:
            raise ConnectionError("the licence server is away")
        return super().step(action)


def fragile_vector(num_envs, **arguments):
    return gym.vector.SyncVectorEnv([lambda: Fragile(**arguments)] * num_envs)


def sturdy_vector(num_envs):
    return gym.vector.SyncVectorEnv([Sturdy] * num_envs)


class SturdyTurns(AECEnv):
    """Two agents take turns at one env."""

    possible_agents = ["left", "right"]  # noqa: RUF012
    metadata = {"name": "turns"}  # noqa: RUF012
    inner = Sturdy

    def __init__(self):
        self.game = self.inner()

    def observation_space(self, agent):
        return Sturdy.observation_space

    def action_space(self, agent):
        return Sturdy.action_space

    def observe(self, agent):
        return np.float32([self.game.state])

    def reset(self, seed=None, options=None):
        self.game.reset(seed=seed)
        self.agents, self.agent_selection = list(self.possible_agents), "left"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[agent := self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0
        _, reward, ended, *_ = self.game.step(action)
        self.rewards, self.terminations = dict.fromkeys(self.agents, reward), dict.fromkeys(self.agents, ended)
        self.agent_selection = "right" if agent == "left" else "left"
        self._accumulate_rewards()


class FragileTurns(SturdyTurns):
    inner = Fragile
