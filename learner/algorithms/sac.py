"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al. 2018)."""

import copy
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollmq.learner.algorithms import (
    ActorOnlyPolicy,
    Agent,
    Algorithm,
    Batch,
    Context,
    ContinuousActions,
    Encoder,
    SamplingNeeds,
    UsageError,
    defaults,
    mean_metrics,
    policy_params,
    polyak_update,
    replay_metrics,
    replay_minibatches,
)

Settings = defaults.SAC


class Critics(nn.Module):
    """Both critics at once: each layer is one batched product. They take actions that are scaled to [-1, 1]."""

    def __init__(self, agent: Agent, settings: Settings) -> None:
        super().__init__()
        self.encoder = Encoder(agent.observation_space)
        self.activation = nn.Tanh() if settings.activation == "tanh" else nn.ReLU()
        widths = self.encoder.width + ContinuousActions(agent.action_space).size, *settings.hidden, 1
        self.layers = nn.ModuleList(twin_layer(inputs, outputs) for inputs, outputs in itertools.pairwise(widths))

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Each critic's values. If they are `frozen`, gradients reach only the inputs."""
        x = torch.cat([features, action], 1).expand(2, -1, -1)
        layers: Any = self.layers
        for index, layer in enumerate(layers):
            weight, bias = (layer["w"].detach(), layer["b"].detach()) if frozen else (layer["w"], layer["b"])
            x = torch.baddbmm(bias, self.activation(x) if index else x, weight)
        return x.squeeze(2)


def twin_layer(inputs: int, outputs: int) -> nn.ParameterDict:
    weight = (torch.rand(2, inputs, outputs) * 2 - 1) / inputs**0.5
    bias = (torch.rand(2, 1, outputs) * 2 - 1) / inputs**0.5
    return nn.ParameterDict({"w": weight, "b": bias})


def prepare(agent: Agent, settings: Settings) -> None:
    if not ContinuousActions.supports(agent.action_space):
        raise UsageError(
            f"SAC needs continuous actions, a Box with finite bounds, and this env has {agent.action_space}. "
            "Use PPO, or DQN for Discrete actions."
        )
    agent.helpers["critics"] = critics = Critics(agent, settings)
    agent.helpers["targets"] = copy.deepcopy(critics).requires_grad_(False)
    agent.helpers["temperature"] = nn.ParameterList([torch.tensor(math.log(settings.initial_alpha))])
    agent.policy.squash = True  # workers pass the Gaussian's samples through tanh


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action in [-1, 1] and its log-density. log(1 - tanh²u) is written so that it stays finite."""
    u = mean + log_std.exp() * noise
    log_jacobian = 2 * (math.log(2) - u - functional.softplus(-2 * u))
    return u.tanh(), (-0.5 * noise.square() - 0.5 * math.log(math.tau) - log_std - log_jacobian).sum(1)


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    helpers: Any = agent.helpers
    critics, targets, (log_alpha,) = helpers["critics"], helpers["targets"], helpers["temperature"]
    actions = ContinuousActions(agent.action_space, agent.device)
    learning_rate = agent.set_learning_rate(context.progress)

    def act(obs: Any) -> tuple[Tensor, Tensor]:
        mean, log_std = actions.split(policy_params(agent.policy.module, obs))
        return squashed_sample(mean, log_std, torch.randn_like(mean))

    records = []
    for data in replay_minibatches(agent, batch, context.rng):
        with torch.no_grad():
            alpha = log_alpha.exp()
            next_action, next_logp = act(data.next_obs)
            next_value = targets(targets.encoder(data.next_obs), next_action).amin(0) - alpha * next_logp
            target = data.reward + data.discount * next_value
        features = critics.encoder(data.obs)
        value_loss = (critics(features, actions.to_unit(data.action)) - target).square().mean()

        action, logp = act(data.obs)
        policy_loss = (alpha * logp - critics(features.detach(), action, frozen=True).amin(0)).mean()
        entropy = -logp.detach().mean()
        temperature_loss = log_alpha * (entropy + actions.size)  # the entropy's target is minus the action's size

        agent.descend(value_loss + policy_loss + temperature_loss)  # they share no weight, so one step serves all
        polyak_update(targets, critics, settings.tau)
        losses = {"value_loss": value_loss.detach(), "policy_loss": policy_loss.detach()}
        records.append(losses | {"entropy": entropy, "alpha": alpha})
    return mean_metrics(records) | replay_metrics(agent) | {"lr": learning_rate}


ALGORITHM = Algorithm(
    settings=Settings,
    update=update,
    sampling=SamplingNeeds(replay_buffer=True),
    network=ActorOnlyPolicy,
    prepare=prepare,
    presets=defaults.PRESETS["sac"],
)
