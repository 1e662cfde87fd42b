"""Proximal policy optimisation with the clipped objective (Schulman et al. 2017).

When batches come from older weights, this is decoupled PPO (Hilton et al. 2021): the ratio is clipped around the
weights that the update starts from, and each row is weighted by its importance ratio. The targets are V-trace's.
"""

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
    shuffled_minibatches,
    standardise,
)

Settings = defaults.PPO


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


ALGORITHM = Algorithm(settings=Settings, update=update, presets=defaults.PRESETS["ppo"], policy_gradient=True)
