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
    excess_kl,
    mean_metrics,
    scheduled_values,
    shuffled_minibatches,
    standardise,
)

Settings = defaults.PPO


def clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, context.lagged)
    learning_rate = agent.set_learning_rate(context.progress)
    scheduled = scheduled_values(settings, context.progress)
    clip, ent_coef = scheduled.get("clip", settings.clip), scheduled.get("ent_coef", settings.ent_coef)
    records: list[dict[str, Tensor]] = []
    stopped_at = None
    for epoch in range(1, settings.epochs + 1):
        may_be_last = epoch == settings.epochs or settings.target_kl is not None
        minibatches = shuffled_minibatches(agent, data, settings.minibatch, context.rng)
        for minibatch in minibatches:
            rows, logp, entropy, value = evaluate_actions(agent, data, minibatch, log_entropy=may_be_last)
            log_ratio = logp - data.logp[rows]
            ratio = log_ratio.exp()
            if may_be_last:
                excess = ratio.detach() - 1
                approx_kl = (excess - log_ratio.detach()).mean()
                if settings.target_kl and records and (stopped_at := excess_kl(agent, approx_kl.item())):
                    break
            advantage = standardise(data.advantage[rows])
            if context.lagged:
                advantage = advantage * data.weight[rows]
            policy_loss = clipped_loss(ratio, advantage, clip)
            value_loss = functional.mse_loss(value, data.target[rows])
            grad_norm = agent.descend(policy_loss + settings.vf_coef * value_loss - ent_coef * entropy)
            if may_be_last:
                records.append(
                    {
                        "policy_loss": policy_loss.detach(),
                        "value_loss": value_loss.detach(),
                        "entropy": entropy.detach(),
                        "approx_kl": approx_kl,
                        "clip_fraction": (excess.abs() > clip).float().mean(),
                        "grad_norm": grad_norm,
                    }
                )
        if stopped_at:
            break
    metrics = mean_metrics(records[-len(minibatches) :])
    if settings.target_kl:
        metrics |= {"approx_kl": stopped_at or metrics["approx_kl"], "epochs": len(records) / len(minibatches)}
    return metrics | {"explained_variance": data.explained_variance, "lr": learning_rate} | scheduled


ALGORITHM = Algorithm(settings=Settings, update=update, presets=defaults.PRESETS["ppo"], policy_gradient=True)
