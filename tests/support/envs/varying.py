"""Envs whose observations have texts and sequences."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from support.envs.single_agent import Counter

WORDS = "", "go", "naïve ☃", "turn left now"
POINT = spaces.Box(1, 9, (2,), np.float32)
KIND = spaces.Discrete(3, start=2)


class Mission(gym.Space):
    """As MiniGrid's: a space of strings that is no Text."""

    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Mission)


def scene(draw):
    """Everything follows from `draw`, so a test can tell what a row must hold."""
    count = draw % 5
    points = np.float32([[1 + index, 1 + draw % 7] for index in range(count)]).reshape(-1, 2)
    kinds = 2 + (draw + np.arange(count)) % 3
    return {
        "cars": tuple(
            {"at": at, "kind": kind, "plate": WORDS[kind - 2]} for at, kind in zip(points, kinds, strict=True)
        ),
        "draw": np.int64(draw),
        "kinds": tuple(kinds[:2]),
        "mission": WORDS[draw % 4],
        "planes": {"at": points, "kind": kinds},
        "points": points[1:],
    }


class Traffic(Counter):
    observation_space = spaces.Dict(
        cars=spaces.Sequence(spaces.Dict(at=POINT, kind=KIND, plate=Mission())),
        draw=spaces.Discrete(40),
        kinds=spaces.Sequence(KIND),
        mission=Mission(),
        planes=spaces.Sequence(spaces.Dict(at=POINT, kind=KIND), stack=True),
        points=spaces.Sequence(POINT, stack=True),
    )

    def observe(self):
        return scene(int(self.np_random.integers(40)))


class Steered(Traffic):
    action_space = spaces.Box(-1, 1, (1,))


class Convoy:
    """A parallel PettingZoo env, with a Traffic for each agent."""

    possible_agents = "a", "b"

    def observation_space(self, agent):
        return Traffic.observation_space

    def action_space(self, agent):
        return Traffic.action_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        return self.observe(), {}

    def step(self, actions):
        self.t += 1
        ended = dict.fromkeys(self.possible_agents, self.t == 3)
        self.agents = [agent for agent in self.agents if not ended[agent]]
        return self.observe(), dict.fromkeys(ended, 1.0), ended, {}, {}

    def observe(self):
        return {agent: scene(int(self.rng.integers(40))) for agent in self.possible_agents}


class Farthest(gym.Env):
    """Pays 1 for naming the side on which the farthest point lies, or for action 2 when there is none."""

    observation_space = spaces.Sequence(spaces.Box(-100, 100, (1,), np.float32), stack=True)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.points = self.np_random.uniform(-100, 100, (self.np_random.integers(5), 1)).astype(np.float32)
        return self.points, {}

    def step(self, action):
        right = int(self.points[np.abs(self.points).argmax(), 0] > 0) if len(self.points) else 2
        return self.points, float(action == right), True, False, {}
