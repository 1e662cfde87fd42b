"""An airliner's descent in BlueSky, through BlueSky-Gym. docs/how-to/simulators/gallery.md has the command."""

import bluesky
import bluesky_gym
import gymnasium as gym
import numpy as np
from bluesky.core import simtime

bluesky_gym.register_envs()


class FreshEpisodes(gym.Wrapper):
    """BlueSky-Gym draws from NumPy's global generator, and keeps the clock and an unfinished episode's aircraft."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        simtime.reset()  # `bluesky.sim.reset` would also load the navigation data again
        bluesky.traf.reset()
        bluesky.stack.stack("DT 1;FF")
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        return self.env.step(action[0])  # it stores the action as a number, which NumPy 2.4 refuses of an array


def make():
    return FreshEpisodes(gym.make("DescentEnv-v0"))
