"""For peers that only step envs: the workload's actor, and the least loop that samples with it and keeps the rows."""

import gymnasium
import numpy as np
import torch
import work
from torch import nn


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return x.float() * self.scale


def actor(shape, outputs):
    if len(shape) == 1:
        layers = [Scaled(1), nn.Linear(*shape, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]
    else:
        layers = [Scaled(1 / 255), nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
        layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()]
        layers.append(nn.Linear(512, outputs))
    return nn.Sequential(*layers)


def race(options, action_space, obs, step):
    """`step` takes actions for the last observations, and returns the next with their rewards and ends."""
    discrete = isinstance(action_space, gymnasium.spaces.Discrete)
    network = actor(obs.shape[1:], action_space.n if discrete else action_space.shape[0])

    @torch.inference_mode()
    def iteration():
        nonlocal obs
        rows = []
        while len(rows) * len(obs) < options.batch:
            params = network(torch.from_numpy(obs := obs.copy()))
            if discrete:
                logs = params.log_softmax(1)
                action = torch.multinomial(logs.exp(), 1)
                action, logp = action[:, 0], logs.gather(1, action)
            else:
                action, logp = params + (noise := torch.randn_like(params)), -0.5 * noise.square().sum(1)
            after, *rest = step(action.numpy() if discrete else action.numpy().clip(-1, 1))[:4]
            rows.append((obs, action, logp, *map(np.copy, rest)))
            obs = after
        return len([np.concatenate(column) for column in zip(*rows, strict=True)][0])  # noqa: RUF015

    work.report(work.rate(iteration, options.seconds))
