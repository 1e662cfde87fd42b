"""One traffic light in SUMO, through sumo-rl. docs/how-to/simulators/gallery.md has the command."""

import os
from importlib import resources

import gymnasium as gym
import numpy as np
import sumo  # noqa: F401  (it sets SUMO_HOME, which sumo-rl needs)

os.environ["LIBSUMO_AS_TRACI"] = "1"  # SUMO then runs inside this process, and opens no port


class SeedEachEpisode(gym.Wrapper):
    """sumo-rl would play the traffic of the last seed again and again."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seeds = np.random.default_rng(seed)
        return self.env.reset(seed=int(self.seeds.integers(2**31)))


def make(seconds=500):
    from sumo_rl import SumoEnvironment

    net = resources.files("sumo_rl") / "nets/single-intersection"
    files = str(net / "single-intersection.net.xml"), str(net / "single-intersection.rou.xml")
    return SeedEachEpisode(SumoEnvironment(*files, single_agent=True, num_seconds=seconds, sumo_warnings=False))
