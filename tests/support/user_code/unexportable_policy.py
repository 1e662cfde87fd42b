"""Users' own torch modules."""

import torch

import rollmq


class Bessel(torch.nn.Module):
    """It does not export to ONNX."""

    def __init__(self, observation_space, action_space, width=8):
        super().__init__()
        self.body = torch.nn.Linear(observation_space.shape[0], width)
        self.head = torch.nn.Linear(width, 1 + rollmq.Distribution.width(action_space))
        self.temperature = 1.0

    def forward(self, obs):
        out = self.head(self.body(obs) + torch.special.bessel_j0(obs[:, :1]))
        return out[:, 1:] / self.temperature, out[:, 0]
