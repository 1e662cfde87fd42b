"""The updates of PPO, A2C and IMPALA. Those in learner/algorithms/ are the reference that they are tested against."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollmq.learner.algorithms import Agent, Batch, Context, estimate_advantages, shuffled_minibatches, standardise
from rollmq.learner.native.descent import Descent, StepMetrics

_LOSSES = ("policy_loss", "value_loss", "entropy", "grad_norm")


def ppo(agent: Agent, batch: Batch, settings: Any, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, context.lagged)
    learning_rate, descent = agent.set_learning_rate(context.progress), Descent(agent, data, clip=settings.clip)
    for _ in range(settings.epochs):
        last_epoch = [descent.step(rows) for rows in shuffled_minibatches(agent, data, settings.minibatch, context.rng)]
    descent.finish()
    return _means(last_epoch, StepMetrics._fields) | {
        "explained_variance": data.explained_variance,
        "lr": learning_rate,
    }


def a2c(agent: Agent, batch: Batch, settings: Any, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, context.lagged)
    learning_rate, descent = agent.set_learning_rate(context.progress), Descent(agent, data)
    metrics = descent.step(np.arange(len(batch)))
    descent.finish()
    return _means([metrics], _LOSSES) | {"explained_variance": data.explained_variance, "lr": learning_rate}


def impala(agent: Agent, batch: Batch, settings: Any, context: Context) -> dict[str, float]:
    data = estimate_advantages(agent, batch, lagged=True)
    learning_rate = agent.set_learning_rate(context.progress)
    descent = Descent(agent, dataclasses.replace(data, advantage=standardise(data.advantage)), standardise=False)
    steps = [descent.step(rows) for rows in shuffled_minibatches(agent, data, settings.minibatch, context.rng)]
    descent.finish()
    return _means(steps, _LOSSES) | {
        "importance_weight": data.weight.mean().item(),
        "explained_variance": data.explained_variance,
        "lr": learning_rate,
    }


def _means(steps: list[StepMetrics], names: Sequence[str]) -> dict[str, float]:
    return {name: sum(getattr(step, name) for step in steps) / len(steps) for name in names}


UPDATES: dict[str, Callable[[Agent, Batch, Any, Context], dict[str, float]]] = {
    "ppo": ppo,
    "a2c": a2c,
    "impala": impala,
}
