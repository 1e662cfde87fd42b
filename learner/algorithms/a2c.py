"""Advantage actor-critic: one gradient step on each batch (Mnih et al. 2016)."""

import torch
from torch import Tensor
from torch.nn import functional

from rollmq.learner.algorithms import (
    Agent,
    Algorithm,
    Batch,
    Context,
    defaults,
    estimate_advantages,
    evaluate_actions,
    mean_metrics,
    scheduled_values,
    standardise,
)

Settings = defaults.A2C


def optimiser(weights: list[Tensor], settings: Settings) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(weights, settings.lr, alpha=0.99, eps=1e-5, foreach=True)


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, context.lagged)
    learning_rate = agent.set_learning_rate(context.progress)
    scheduled = scheduled_values(settings, context.progress)
    ent_coef = scheduled.get("ent_coef", settings.ent_coef)
    rows, logp, entropy, value = evaluate_actions(agent, data)
    policy_loss = -(logp * data.weight[rows] * standardise(data.advantage[rows])).mean()
    value_loss = functional.mse_loss(value, data.target[rows])
    grad_norm = agent.descend(policy_loss + settings.vf_coef * value_loss - ent_coef * entropy)
    record = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": grad_norm}
    return mean_metrics([record]) | {"explained_variance": data.explained_variance, "lr": learning_rate} | scheduled


ALGORITHM = Algorithm(settings=Settings, update=update, optimiser=optimiser, policy_gradient=True)
