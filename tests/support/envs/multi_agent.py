"""Small PettingZoo envs with known answers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Play(ParallelEnv):
    """Each life is (agent, first step, last step). An agent sees (step, last action, a random number) and earns step.

    `gifts` maps a step to more rewards. With `jitter`, lives end up to that much later, at random.
    """

    def __init__(self, lives=(("a", 0, 4), ("b", 0, 2), ("c", 1, 3)), gifts=None, jitter=0, listed=True):
        self.plan, self.gifts, self.jitter = lives, gifts or {}, jitter
        if listed:
            self.possible_agents = sorted({life[0] for life in lives})

    def observation_space(self, agent):
        seen = spaces.Box(-np.inf, np.inf, (3,))
        return spaces.Dict(seen=seen, wings=spaces.Discrete(2)) if agent.startswith("bird") else seen

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent.startswith("bird") else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.lives = [(name, first, last + self.rng.integers(self.jitter + 1)) for name, first, last in self.plan]
        self.t, self.agents = 0, [name for name, first, _ in self.lives if first == 0]
        return {name: self.show(name, -1) for name in self.agents}, {name: {} for name in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(self.action_space(name).contains(action) for name, action in actions.items())
        self.t += 1
        self.agents = [name for name, first, last in self.lives if first <= self.t < last]
        obs = {name: self.show(name, actions.get(name, -1)) for name in sorted({*actions, *self.agents})}
        rewards = dict.fromkeys(actions, float(self.t)) | self.gifts.get(self.t, {})
        terminated = {name: name not in self.agents for name in obs}
        return obs, rewards, terminated, dict.fromkeys(obs, False), {name: {"step": self.t} for name in obs}

    def show(self, name, action):
        seen = np.array([self.t, np.sum(action), self.rng.random()], np.float32)
        return {"seen": seen, "wings": 1} if name.startswith("bird") else seen


class Turns(AECEnv):
    """A and B take turns, and whoever makes the last move wins. An episode's length is drawn from `lengths`."""

    possible_agents = ("A", "B")

    def __init__(self, lengths=(2,)):
        self.lengths = lengths

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.agent_selection = ["A", "B"], "A"
        self.moves, self.last_move, self.length = 0, -1, self.rng.choice(self.lengths)
        self.rewards, self._cumulative_rewards = {"A": 0, "B": 0}, {"A": 0, "B": 0}
        self.terminations = dict.fromkeys(self.agents, self.length == 0)
        self.truncations, self.infos = dict.fromkeys(self.agents, False), {"A": {}, "B": {}}

    def observe(self, agent):
        return np.array([self.moves, self.last_move], np.float32)

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves, self.last_move, self.agent_selection = self.moves + 1, action, "B" if mover == "A" else "A"
        if self.moves == self.length:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)


CROWD = (("a", 0, 5), ("b", 0, 1), ("bird_0", 0, 3), ("bird_1", 2, 5), ("b", 4, 6))
SPECIES = {"bird_*": "birds", "*": "walkers"}


def two_species():
    return Play(CROWD, gifts={7: {"bird_0": 1.0}}, jitter=2)


def tictactoe():
    from pettingzoo.classic.tictactoe.tictactoe import env

    return env()
