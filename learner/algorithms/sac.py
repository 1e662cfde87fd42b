"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al. 2018)."""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollmq.learner import offpolicy
from rollmq.learner.agent import Agent, Context, Positive, Share, means
from rollmq.learner.policy import ACTIVATIONS, Direct, Encoder, call
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError
from rollmq.schemas.heads import heads, ranges


@dataclass(frozen=True)
class Settings(offpolicy.ReplaySettings):
    max_grad_norm: Positive = 1e30
    tau: Share = 0.005
    initial_alpha: Positive = 1.0


network = Direct  # its parameters are those of a Gaussian, before tanh


class Critics(nn.Module):
    """Both at once: each layer is one batched product. Actions are scaled to [-1, 1]."""

    def __init__(self, agent: Agent, settings: Settings) -> None:
        super().__init__()
        self.encoder, self.activation = Encoder(agent.layouts.obs), ACTIVATIONS[settings.activation]()
        inputs = self.encoder.width + sum(leaf.size for leaf in agent.layouts.action.leaves)
        self.layers = nn.ModuleList(
            nn.ParameterDict({key: (torch.rand(2, rows, b) * 2 - 1) / a**0.5 for key, rows in (("w", a), ("b", 1))})
            for a, b in itertools.pairwise((inputs, *settings.hidden, 1))
        )

    def forward(self, features: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        x = torch.cat([features, action], 1).expand(2, -1, -1)
        layers: Any = self.layers
        for index, layer in enumerate(layers):
            w, b = (layer["w"].detach(), layer["b"].detach()) if frozen else (layer["w"], layer["b"])
            x = torch.baddbmm(b, self.activation(x) if index else x, w)
        return x.squeeze(2)


def prepare(agent: Agent, settings: Settings) -> None:
    if not all(leaf.kind == "box" and ranges(leaf)[0].all() for leaf in agent.layouts.action.leaves):
        raise UsageError(
            f"SAC needs continuous actions, a Box with finite bounds, and this env has {agent.action_space}. "
            "Use PPO, or DQN for Discrete actions."
        )
    offpolicy.add_buffer(agent, settings)
    agent.helpers["critics"] = critics = Critics(agent, settings)
    agent.helpers["targets"] = copy.deepcopy(critics).requires_grad_(False)
    agent.helpers["temperature"] = nn.ParameterList([torch.tensor(math.log(settings.initial_alpha))])
    agent.policy.squash = True


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action in [-1, 1] and its log-density. log(1 - tanh²u) is written so that it stays finite."""
    u = mean + log_std.exp() * noise
    stretch = 2 * (math.log(2) - u - functional.softplus(-2 * u))
    return u.tanh(), (-0.5 * noise.square() - 0.5 * math.log(math.tau) - log_std - stretch).sum(1)


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    helpers: Any = agent.helpers
    critics, targets, (log_alpha,) = helpers["critics"], helpers["targets"], helpers["temperature"]
    layout, rate, records = agent.layouts.action, agent.set_rate(context.progress), []
    _, middle, half = (agent.tensor(np.concatenate(x)).float() for x in zip(*map(ranges, layout.leaves), strict=True))
    sizes = [head.leaf.size for head in heads(layout) for _ in ("mean", "log_std")]

    def act(obs: Any) -> tuple[Tensor, Tensor]:
        parts = call(agent.policy.module, obs).params.split(sizes, 1)
        mean, log_std = torch.cat(parts[::2], 1), torch.cat(parts[1::2], 1)
        return squashed_sample(mean, log_std, torch.randn_like(mean))

    for data in offpolicy.minibatches(agent, batch, settings, context):
        with torch.no_grad():
            alpha, (action, logp) = log_alpha.exp(), act(data.next_obs)
            worth = targets(targets.encoder(data.next_obs), action).amin(0) - alpha * logp
            taken = (torch.cat([leaf.reshape(len(leaf), -1) for leaf in data.action], 1).float() - middle) / half
        features = critics.encoder(data.obs)
        value_loss = (critics(features, taken) - (data.reward + data.discount * worth)).square().mean()
        action, logp = act(data.obs)
        policy_loss = (alpha * logp - critics(features.detach(), action, frozen=True).amin(0)).mean()
        entropy = -logp.detach().mean()
        # The three losses share no weight, so one step serves all. The entropy's target is minus the actions' size.
        agent.descend(value_loss + policy_loss + log_alpha * (entropy + len(half)))
        offpolicy.follow(targets, critics, settings.tau)
        losses = {"value_loss": value_loss.detach(), "policy_loss": policy_loss.detach()}
        records.append(losses | {"entropy": entropy, "alpha": alpha})
    return means(records) | offpolicy.counts(agent, settings) | {"lr": rate}
