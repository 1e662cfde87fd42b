"""Small runs that take each algorithm and kind of network through a device."""

import functools

import numpy as np
from gymnasium import spaces
from torch import nn

import rollmq
from support.envs.batched import Masked
from support.envs.multi_agent import SPECIES, Play, two_species
from support.envs.single_agent import Counter, Echo
from support.envs.varying import Traffic
from support.paths import ROOT


class Frames(Counter):
    """Noise of Atari's size, which pays for the action that its first pixel names."""

    observation_space = spaces.Dict(luck=spaces.Box(0, 1, (1,)), screen=spaces.Box(0, 255, (4, 84, 84), np.uint8))

    def observe(self):
        self.screen = self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8)
        return {"luck": self.np_random.random(1, np.float32), "screen": self.screen}

    def step(self, action):
        reward = float(action == self.screen[0, 0, 0] % 2)
        obs, _, *rest = super().step(action)
        return obs, reward, *rest


class Own(nn.Module):
    """CartPole's four numbers, as a sequence for `body`."""

    def __init__(self, observation_space, action_space, body):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 16), nn.Linear(64, 3)
        self.body = {
            "batch norm": lambda: nn.BatchNorm1d(4),
            "attention": lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
            "median": Median,
        }[body]()

    def forward(self, obs):
        out = self.head(self.body(self.embed(obs.unsqueeze(2))).flatten(1))
        return out[:, 1:], out[:, 0]


class Median(nn.Module):
    def forward(self, x):
        return x - x.median(2, keepdim=True).values


SMALL = {"envs": 8, "horizon": 32, "engine": "torch"}
REPLAY = {"warmup": 128, "buffer": 1000, "minibatch": 32, "updates_per_step": 0.05}
BRIEF = {"epochs": 2, "minibatch": 128}
NAVIGATION = f"{ROOT}/examples/navigation.py"
RUNS = {
    "ppo": ("CartPole-v1", {"set": BRIEF | {"target_kl": 0.05}, "eval_every": 512, "eval_episodes": 2}),
    "lag": ("Pendulum-v1", {"set": BRIEF, "lag": 1}),
    "a2c": ("CartPole-v1", {"algo": "a2c"}),
    "impala": ("CartPole-v1", {"algo": "impala", "lag": 1}),
    "dqn": (Masked, {"algo": "dqn", "set": REPLAY}),
    "dqn on images": (Frames, {"algo": "dqn", "set": REPLAY}),
    "sac": ("Pendulum-v1", {"algo": "sac", "set": REPLAY}),
    "maml": (
        f"{NAVIGATION}:Navigation",
        {"algo": "maml", "tasks": [{"goal": [0.3, 0.1]}, {"goal": [-0.2, 0.4]}], "max_episode_steps": 10},
    ),
    "own algorithm": ("CartPole-v1", {"algo": f"{ROOT}/examples/reinforce.py"}),
    "images": (Frames, {"set": BRIEF, "critic_only": ["luck"]}),
    "masks": (Masked, {"set": BRIEF}),
    "nested": (Echo, {"set": BRIEF}),
    "sequences": (Traffic, {"set": BRIEF}),
    "lstm": ("CartPole-v1", {"set": BRIEF | {"recurrent": "lstm"}}),
    "gru": ("Pendulum-v1", {"set": BRIEF | {"recurrent": "gru"}}),
    "two policies": (two_species, {"set": BRIEF, "agent_policies": SPECIES}),
    "self-play": (Play, {"set": BRIEF, "self_play": 1}),
    "batch norm": ("CartPole-v1", {"set": BRIEF, "policy": functools.partial(Own, body="batch norm")}),
}


def train(name, out, **more):
    env, settings = RUNS[name]
    return rollmq.train(env, out=out, **SMALL | settings | {"iterations": 3, "workers": 1, "device": "cuda"} | more)
