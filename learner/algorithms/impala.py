"""IMPALA: an actor-critic whose targets V-trace corrects for the workers' older weights (Espeholt et al. 2018)."""

from dataclasses import dataclass

import torch

from rollmq.learner.agent import ActorCriticSettings, Agent, Context, Count, Share, Weight, means, standardised
from rollmq.schemas.batch import Batch


@dataclass(frozen=True)
class Settings(ActorCriticSettings):
    gamma: Share = 0.99
    gae_lambda: Share = 1.0
    ent_coef: Weight = 0.01
    minibatch: Count = 256


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    data, rate, records = agent.experience(batch, lagged=True), agent.set_rate(context.progress), []
    advantage = data.weight * standardised(data.advantage)
    for sequences in agent.minibatches(data, settings.minibatch, context.rng):
        rows, logp, entropy, value = agent.evaluate(data, sequences)
        policy_loss = -(logp * advantage[rows]).mean()
        value_loss = torch.nn.functional.mse_loss(value, data.target[rows])
        norm = agent.descend(policy_loss + settings.vf_coef * value_loss - settings.ent_coef * entropy)
        records.append({"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "grad_norm": norm})
    figures = {"importance_weight": data.weight.mean().item(), "explained_variance": data.explained_variance}
    return means(records) | figures | {"lr": rate}
