"""Proximal policy optimisation with the clipped objective (Schulman et al. 2017).

Under a lag the ratio is clipped around the weights that the update starts from, and the workers' `logp` weighs each
row and corrects the targets by V-trace. Clipping around the workers' weights would pull the policy back to them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollmq.learner.agent import ActorCriticSettings, Agent, Context, Count, Positive, means, standardised
from rollmq.schemas.batch import Batch


@dataclass(frozen=True)
class Settings(ActorCriticSettings):
    epochs: Count = 10
    minibatch: Count = 512
    clip: Positive = 0.2


def clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data, rate, records = agent.experience(batch, context.lagged), agent.set_rate(context.progress), []
    for epoch in range(1, settings.epochs + 1):
        last = epoch == settings.epochs
        for sequences in agent.minibatches(data, settings.minibatch, context.rng):
            rows, logp, entropy, value = agent.evaluate(data, sequences, logged=last)
            log_ratio = logp - data.logp[rows]
            ratio = log_ratio.exp()
            advantage = standardised(data.advantage[rows])
            policy_loss = clipped_loss(
                ratio, advantage * data.weight[rows] if context.lagged else advantage, settings.clip
            )
            value_loss = torch.nn.functional.mse_loss(value, data.target[rows])
            norm = agent.descend(policy_loss + settings.vf_coef * value_loss - settings.ent_coef * entropy)
            if not last:
                continue  # the diagnostics are the last epoch's
            excess = ratio.detach() - 1
            records.append(
                {
                    "policy_loss": policy_loss,
                    "value_loss": value_loss,
                    "entropy": entropy,
                    "approx_kl": (excess - log_ratio.detach()).mean(),
                    "clip_fraction": (excess.abs() > settings.clip).float().mean(),
                    "grad_norm": norm,
                }
            )
    return means(records) | {"explained_variance": data.explained_variance, "lr": rate}
