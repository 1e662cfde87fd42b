"""The steps that algorithms with a replay buffer share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.algorithms.common.schedules import due_transitions
from rollmq.learner.policies.interface import call
from rollmq.learner.policies.specification import is_bounded_box
from rollmq.learner.torch_internals import lerp_in_place
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError
from rollmq.schemas.spaces.gymnasium_spaces import action_layout
from rollmq.schemas.spaces.heads import GaussianHead


@dataclass(frozen=True)
class Minibatch:
    """Transitions of up to `n_step` steps. The target of each is `reward + discount * value(next_obs)`."""

    number: int  # of this update in the whole run, from 1
    obs: Any  # normalised, and nested as the space is
    action: Any
    reward: Tensor
    discount: Tensor
    next_obs: Any
    next_mask: Tensor  # it has no columns where actions cannot be masked


def replay_minibatches(agent: Agent, batch: Batch, rng: np.random.Generator) -> Iterator[Minibatch]:
    """Stores the batch, and yields a minibatch for each update that is now due."""
    layouts = agent.layouts
    for (number,), drawn in due_transitions(agent, batch, rng):
        yield Minibatch(
            number=number,
            obs=layouts.obs.nest(agent.normalised(drawn.obs)),
            action=layouts.action.nest([agent.to_tensor(leaf) for leaf in drawn.action]),
            reward=agent.to_tensor(drawn.reward),
            discount=agent.to_tensor(drawn.discount),
            next_obs=layouts.obs.nest(agent.normalised(drawn.next_obs)),
            next_mask=agent.to_tensor(drawn.next_mask),
        )


def policy_params(module: nn.Module, obs: Any) -> Tensor:
    """The parameters that a module returns, whether or not it also returns a value."""
    return call(module, obs).params


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Moves a target network's parameters this share of the way to the source's, and copies its buffers."""
    lerp_in_place(list(target.parameters()), list(source.parameters()), tau)
    for ours, theirs in zip(target.buffers(), source.buffers(), strict=True):
        ours.copy_(theirs)


class ContinuousActions:
    """An action space of Boxes with finite bounds, nested in any way, seen as one vector of `size` numbers.

    The vector leaves out locked entries, whose two bounds are equal.
    """

    def __init__(self, action_space: Any, device: torch.device | str = "cpu") -> None:
        if not self.supports(action_space):
            raise UsageError(f"ContinuousActions needs Boxes with finite bounds, not {action_space}.")
        self._layout = action_layout(action_space)
        ranges = [head.ranges for head in self._layout.heads if isinstance(head, GaussianHead)]
        free, middle, half = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*ranges, strict=True))
        self._free = None if free.all() else free.nonzero()[:, 0].to(device)
        self._middle, self._half = middle[free].float().to(device), half[free].float().to(device)
        self.size = len(self._half)
        self._widths = [leaf.size for leaf in self._layout.leaves for _ in ("mean", "log_std")]

    @staticmethod
    def supports(action_space: Any) -> bool:
        return is_bounded_box(action_layout(action_space))

    def split(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the log standard deviations in a policy's parameters."""
        parts = params.split(self._widths, 1)
        return self._joined(parts[::2]), self._joined(parts[1::2])

    def to_unit(self, action: Any) -> Tensor:
        """A batch of actions as vectors, scaled from their bounds to [-1, 1]."""
        vectors = self._joined([leaf.reshape(len(leaf), -1) for leaf in self._layout.pick(action)])
        return (vectors.float() - self._middle) / self._half

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        whole = torch.cat(list(parts), 1)
        return whole if self._free is None else whole.index_select(1, self._free)
