"""Advantage actor-critic: one gradient step on each batch (Mnih et al. 2016)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollmq.learner.agent import ActorCriticSettings, Agent, Context, Share, means, standardised
from rollmq.schemas.batch import Batch


@dataclass(frozen=True)
class Settings(ActorCriticSettings):
    # One step on each batch leaves the critic far behind, so the advantages lean on it little.
    gamma: Share = 0.99
    gae_lambda: Share = 1.0


def optimiser(weights: list[Tensor], settings: Settings) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(weights, settings.lr, alpha=0.99, eps=1e-5, foreach=True)


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data, rate = agent.experience(batch, context.lagged), agent.set_rate(context.progress)
    rows, logp, entropy, value = agent.evaluate(data, np.arange(len(data.starts)))
    policy_loss = -(logp * data.weight[rows] * standardised(data.advantage[rows])).mean()
    value_loss = torch.nn.functional.mse_loss(value, data.target[rows])
    norm = agent.descend(policy_loss + settings.vf_coef * value_loss - settings.ent_coef * entropy)
    record = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": norm}
    return means([record]) | {"explained_variance": data.explained_variance, "lr": rate}
