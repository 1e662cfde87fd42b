"""Advantage actor-critic: one gradient step on each batch (Mnih et al. 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rollmq.learner.algorithms import (
    ActorCriticSettings,
    Agent,
    Algorithm,
    Batch,
    Context,
    Fraction,
    estimate_advantages,
    evaluate_actions,
    mean_metrics,
    standardise,
)


@dataclass(frozen=True)
class Settings(ActorCriticSettings):
    # One step on each batch leaves the critic far behind, so the advantages lean on it little.
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 1.0


def optimiser(weights: list[Tensor], settings: Settings) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(weights, settings.lr, alpha=0.99, eps=1e-5, foreach=True)


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, context.lagged)
    learning_rate = agent.set_learning_rate(context.progress)
    rows, logp, entropy, value = evaluate_actions(agent, data)
    policy_loss = -(logp * data.weight[rows] * standardise(data.advantage[rows])).mean()
    value_loss = functional.mse_loss(value, data.target[rows])
    grad_norm = agent.descend(policy_loss + settings.vf_coef * value_loss - settings.ent_coef * entropy)
    record = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": grad_norm}
    return mean_metrics([record]) | {"explained_variance": data.explained_variance, "lr": learning_rate}


ALGORITHM = Algorithm(settings=Settings, update=update, optimiser=optimiser, policy_gradient=True)
