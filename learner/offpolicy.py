"""The steps that algorithms with a replay buffer share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from rollmq.learner.agent import Agent, Context, Count, NetworkSettings, Positive, Share, Weight
from rollmq.learner.buffer import Buffer
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError


@dataclass(frozen=True)
class ReplaySettings(NetworkSettings):
    hidden: tuple[Count, ...] = (256, 256)
    activation: Literal["tanh", "relu"] = "relu"
    normalise_obs: bool = False
    lr: Weight = 3e-4
    anneal_lr: bool = False
    gamma: Share = 0.99
    max_grad_norm: Positive = 10.0
    buffer: Annotated[int, Meta(ge=2)] = 100_000
    warmup: Annotated[int, Meta(ge=0)] = 1000
    minibatch: Count = 256
    updates_per_step: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    n_step: Annotated[int, Meta(ge=1, le=1000)] = 1

    def __post_init__(self) -> None:
        if self.warmup > self.buffer:
            raise UsageError(
                f"The warm-up of {self.warmup:,} steps is above the buffer's size of {self.buffer:,}, so it could "
                "never be held. Lower --set warmup, or raise --set buffer."
            )
        if self.recurrent:
            raise UsageError("A replay buffer keeps no recurrent state. Leave out --set recurrent, or use PPO.")


@dataclass(frozen=True)
class Minibatch:
    number: int  # of this update in the whole run, from 1
    obs: Any
    action: list[Tensor]
    reward: Tensor
    discount: Tensor
    next_obs: Any
    next_mask: Tensor


def add_buffer(agent: Agent, settings: ReplaySettings) -> None:
    if agent.policy.state_size:
        raise UsageError("A replay buffer keeps no recurrent state. Use a policy without `state_size`, or PPO.")
    agent.buffer = Buffer(agent.layouts, settings.buffer, agent.peers)


def minibatches(agent: Agent, batch: Batch, settings: ReplaySettings, context: Context) -> Iterator[Minibatch]:
    """Stores the batch, and yields the updates that it has earned. Sampling waits for them, so the ratio holds."""
    buffer = agent.buffer
    assert buffer
    done = _earned(agent, settings)
    buffer.add(batch, settings.gamma, settings.n_step)
    for number in range(done + 1, _earned(agent, settings) + 1):
        drawn = buffer.sample(-(-settings.minibatch // agent.team.size), context.rng)
        obs, next_obs = (agent.layouts.obs.nest(agent.prepared(leaves)) for leaves in (drawn.obs, drawn.next_obs))
        reward, discount, mask, *action = map(
            agent.tensor, (drawn.reward, drawn.discount, drawn.next_mask, *drawn.action)
        )
        yield Minibatch(number, obs, action, reward, discount, next_obs, mask)


def _earned(agent: Agent, settings: ReplaySettings) -> int:
    assert agent.buffer
    return int(settings.updates_per_step * max(sum(agent.team.gather(agent.buffer.rows)) - settings.warmup, 0))


def counts(agent: Agent, settings: ReplaySettings) -> dict[str, float]:
    assert agent.buffer
    return {"updates": _earned(agent, settings), "buffer_size": min(agent.buffer.entries, agent.buffer.capacity)}


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, share: float) -> None:
    """Moves a target network this share of the way."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), share)
    for ours, theirs in zip(target.buffers(), source.buffers(), strict=True):
        ours.copy_(theirs)
