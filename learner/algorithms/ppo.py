"""Proximal policy optimisation with the clipped objective (Schulman et al. 2017).

When batches come from older weights, this is decoupled PPO (Hilton et al. 2021): the ratio is clipped around the
weights that the update starts from, and each row is weighted by its importance ratio. The targets are V-trace's.
"""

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
    Count,
    Positive,
    estimate_advantages,
    evaluate_actions,
    mean_metrics,
    shuffled_minibatches,
    standardise,
)


@dataclass(frozen=True)
class Settings(ActorCriticSettings):
    epochs: Count = 10
    minibatch: Count = 512
    clip: Positive = 0.2


def clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, context.lagged)
    learning_rate = agent.set_learning_rate(context.progress)
    records = []
    for epoch in range(1, settings.epochs + 1):
        last_epoch = epoch == settings.epochs
        for minibatch in shuffled_minibatches(agent, data, settings.minibatch, context.rng):
            rows, logp, entropy, value = evaluate_actions(agent, data, minibatch, log_entropy=last_epoch)
            log_ratio = logp - data.logp[rows]
            ratio = log_ratio.exp()
            advantage = standardise(data.advantage[rows])
            if context.lagged:
                advantage = advantage * data.weight[rows]
            policy_loss = clipped_loss(ratio, advantage, settings.clip)
            value_loss = functional.mse_loss(value, data.target[rows])
            grad_norm = agent.descend(policy_loss + settings.vf_coef * value_loss - settings.ent_coef * entropy)
            if last_epoch:
                excess = ratio.detach() - 1
                records.append(
                    {
                        "policy_loss": policy_loss,
                        "value_loss": value_loss,
                        "entropy": entropy,
                        "approx_kl": (excess - log_ratio.detach()).mean(),
                        "clip_fraction": (excess.abs() > settings.clip).float().mean(),
                        "grad_norm": grad_norm,
                    }
                )
    return mean_metrics(records) | {"explained_variance": data.explained_variance, "lr": learning_rate}


PRESETS = {
    "Acrobot-v1": {"steps": 200_000, "set": {"lr": 3e-3, "gamma": 0.99, "gae_lambda": 0.95, "epochs": 5}},
    "LunarLander-v3": {
        "steps": 1_000_000,
        "horizon": 256,
        "set": {"lr": 1e-3, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01, "epochs": 8, "minibatch": 512},
    },
    "HalfCheetah-v5": {
        "steps": 1_000_000,
        "horizon": 256,
        "set": {"lr": 1e-3, "gamma": 0.98, "gae_lambda": 0.92, "epochs": 10, "minibatch": 512},
    },
    "Hopper-v5": {
        "steps": 1_000_000,
        "horizon": 256,
        "set": {"lr": 1e-3, "gamma": 0.99, "gae_lambda": 0.95, "epochs": 10, "minibatch": 512},
    },
}

ALGORITHM = Algorithm(settings=Settings, update=update, presets=PRESETS, policy_gradient=True)
