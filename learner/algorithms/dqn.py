"""Deep Q-learning (Mnih et al. 2015) with double targets (van Hasselt et al. 2016) over n steps."""

import copy

import torch
from gymnasium.spaces import Discrete
from torch import Tensor
from torch.nn import functional

from rollmq.learner.algorithms import (
    ActorOnlyPolicy,
    Agent,
    Algorithm,
    Batch,
    Context,
    SamplingNeeds,
    UsageError,
    defaults,
    mean_metrics,
    policy_params,
    polyak_update,
    replay_metrics,
    replay_minibatches,
)

Settings = defaults.DQN


def prepare(agent: Agent, settings: Settings) -> None:
    if not isinstance(agent.action_space, Discrete):
        raise UsageError(f"DQN needs Discrete actions, and this env has {agent.action_space}. Use SAC or PPO.")
    agent.helpers["target"] = copy.deepcopy(agent.policy.module).requires_grad_(False)
    agent.policy.epsilon = torch.ones(())  # which tells workers that the policy's parameters are Q-values


def double_targets(reward: Tensor, discount: Tensor, *, online: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The online network's Q-values choose the best next action that is allowed, and the target's give its value."""
    best = online.masked_fill(~mask, -torch.inf).argmax(1, keepdim=True)
    return reward + discount * target.gather(1, best).squeeze(1)


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    assert isinstance(agent.action_space, Discrete)
    online, target, first_action = agent.policy.module, agent.helpers["target"], int(agent.action_space.start)
    learning_rate = agent.set_learning_rate(context.progress)
    records = []
    for data in replay_minibatches(agent, batch, context.rng):
        with torch.no_grad():
            next_online, next_target = policy_params(online, data.next_obs), policy_params(target, data.next_obs)
            targets = double_targets(
                data.reward, data.discount, online=next_online, target=next_target, mask=data.next_mask
            )
        q = policy_params(online, data.obs).gather(1, data.action.long()[:, None] - first_action).squeeze(1)
        loss = functional.mse_loss(q, targets)  # Huber's loss would play down rare falls, which matter most
        records.append({"value_loss": loss.detach(), "mean_q": q.detach().mean(), "grad_norm": agent.descend(loss)})
        if data.number % settings.target_every == 0:
            polyak_update(target, online, tau=1.0)

    epsilon = settings.epsilon(context.progress)
    agent.policy.epsilon = torch.tensor(epsilon)
    return mean_metrics(records) | replay_metrics(agent) | {"epsilon": epsilon, "lr": learning_rate}


ALGORITHM = Algorithm(
    settings=Settings,
    update=update,
    sampling=SamplingNeeds(replay_buffer=True),
    network=ActorOnlyPolicy,
    prepare=prepare,
    presets=defaults.PRESETS["dqn"],
)
