"""An algorithm whose step is linear in the rows, so that the mean over two halves must equal that over the whole."""

from dataclasses import dataclass

import torch


@dataclass
class Settings:
    lr: float = 1.0


def optimiser(weights, settings):
    return torch.optim.SGD(weights, settings.lr)


def update(agent, batch, settings, context):
    data = batch.to_torch()
    params, _ = agent.policy(data["obs"])
    agent.descend((params[:, 0] * (data["slot"] + data["t"])).mean())
