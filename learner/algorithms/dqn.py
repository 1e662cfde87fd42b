"""Deep Q-learning (Mnih et al. 2015) with double targets (van Hasselt et al. 2016) over n steps."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from rollmq.learner import offpolicy
from rollmq.learner.agent import Agent, Context, Count, Positive, Share, means
from rollmq.learner.policy import Direct, call
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError


@dataclass(frozen=True)
class Settings(offpolicy.ReplaySettings):
    minibatch: Count = 128
    updates_per_step: Positive = 0.25
    n_step: Count = 3
    target_every: Count = 250
    final_epsilon: Share = 0.05
    explore_share: Share = 0.2


network = Direct  # its parameters are the Q-values


def prepare(agent: Agent, settings: Settings) -> None:
    if agent.layouts.action.space.kind != "discrete":
        raise UsageError(f"DQN needs Discrete actions, and this env has {agent.action_space}. Use SAC or PPO.")
    offpolicy.add_buffer(agent, settings)
    agent.helpers["target"] = copy.deepcopy(agent.policy.module).requires_grad_(False)
    agent.policy.epsilon = torch.ones(())


def double_targets(reward: Tensor, discount: Tensor, *, choosing: Tensor, judging: Tensor, mask: Tensor) -> Tensor:
    """One network's Q-values choose the best next action that is allowed, and the other's say what it is worth."""
    best = choosing.masked_fill(~mask, -torch.inf).argmax(1, keepdim=True)
    return reward + discount * judging.gather(1, best).squeeze(1)


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    online, target, first = agent.policy.module, agent.helpers["target"], int(agent.layouts.action.leaves[0].low)
    rate, records = agent.set_rate(context.progress), []
    for data in offpolicy.minibatches(agent, batch, settings, context):
        with torch.no_grad():
            choosing, judging = (call(module, data.next_obs).params for module in (online, target))
            wanted = double_targets(data.reward, data.discount, choosing=choosing, judging=judging, mask=data.next_mask)
        q = call(online, data.obs).params.gather(1, data.action[0].long()[:, None] - first).squeeze(1)
        loss = torch.nn.functional.mse_loss(q, wanted)  # Huber's would play down rare falls, which matter most
        records.append({"value_loss": loss.detach(), "mean_q": q.detach().mean(), "grad_norm": agent.descend(loss)})
        if data.number % settings.target_every == 0:
            offpolicy.follow(target, online, 1.0)
    left = max(1 - context.progress / settings.explore_share, 0) if settings.explore_share else 0
    epsilon = settings.final_epsilon + (1 - settings.final_epsilon) * left
    agent.policy.epsilon = torch.tensor(epsilon)
    return means(records) | offpolicy.counts(agent, settings) | {"epsilon": epsilon, "lr": rate}
