"""The text of files as users write them."""

import textwrap


def env_file(top="", init="pass", reset="pass", step="pass", reward="1.0", t="self.t", body="pass"):
    """An env `Env`, and its factories `make` and `other`. Its episodes have 20 steps, which it counts in `t`."""
    declaration = f"global {t}" if t.isidentifier() else "pass"
    return f"""import gymnasium as gym
import numpy as np
{textwrap.dedent(top)}

class Env(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)
    {body}

    def __init__(self, **arguments):
        self.arguments = arguments
        {init}

    def reset(self, *, seed=None, options=None):
        {declaration}
        super().reset(seed=seed)
        {t} = 0
        {reset}
        return np.float32([0]), {{}}

    def step(self, action):
        {declaration}
        {t} += 1
        {step}
        return np.float32([{t}]), float({reward}), {t} >= 20, False, {{}}


def make(**arguments):
    return Env(**arguments)


def other(**arguments):
    return Env(**arguments)
"""
