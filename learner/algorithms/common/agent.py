"""One policy in training, with its optimiser and all else that its algorithm keeps."""

import logging
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from rollmq.learner.algorithms.common.interface import Algorithm, not_finite
from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.algorithms.common.schedules import learning_rate
from rollmq.learner.devices import WITHOUT_FLOAT64, Uploader
from rollmq.learner.policies.action_scaling import stop_scaling
from rollmq.learner.policies.networks import Policy, architecture_of, widen_half_precision
from rollmq.learner.policies.normalisation import Moments, Normalised
from rollmq.learner.torch_internals import multiply_in_place, total_norm
from rollmq.learner.training.ranks.process_group import SINGLE_PROCESS, ProcessGroup
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import critic_space
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.layout import Arrays

log = logging.getLogger("rollmq")


class Agent(nn.Module):
    """`policy` is published, and `helpers` are not. A checkpoint has both, the optimiser and any replay buffer."""

    def __init__(
        self,
        module: nn.Module,
        layouts: PolicyLayouts,
        algorithm: Algorithm,
        settings: Any,
        *,
        device: str = "cpu",
        policies_in_run: int = 1,
        process_group: ProcessGroup = SINGLE_PROCESS,
        critic_only: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        self.layouts, self.settings, self.process_group = layouts, settings, process_group
        self.observation_space = to_gym(critic_space(layouts.spaces.observation, critic_only))
        self.action_space = to_gym(layouts.spaces.action)
        self.device = torch.device(device)
        self.to_tensor = Uploader(self.device)
        if widen_half_precision(module):
            log.warning("The policy has 16-bit weights. It is trained, saved and run in float32")
        self.policy = Normalised(module, layouts.obs, settings.normalise_obs)
        self.helpers = nn.ModuleDict()
        self.return_moments = Moments()
        self.discounted_returns: dict[str, float] = {}  # of the running episodes, for scaling the rewards
        self.inexact_operations: set[str] = set()  # those of its updates that have no deterministic kernel
        if algorithm.prepare:
            algorithm.prepare(self, settings)
        if self.policy.squash or not settings.scale_actions:  # a squashed sample is scaled after its tanh
            stop_scaling(self)
        self.check_fusing()
        self.replay_buffer = self._new_replay_buffer(policies_in_run) if algorithm.sampling.replay_buffer else None
        self._statistics_on_cpu = self.device.type in WITHOUT_FLOAT64
        for part in (module, self.helpers) if self._statistics_on_cpu else (self,):
            part.to(self.device)
        self.weights: list[Any] = [weight for weight in self.parameters() if weight.requires_grad]
        try:
            self.optimiser = algorithm.optimiser(self.weights, settings)
        except ValueError as error:
            raise UsageError(f"The optimiser refuses its settings: {error}. Correct --set.") from error
        averaging = process_group.averaging(self.weights)
        # Only its method is kept, because a submodule would be in the checkpoint.
        self._averaged_over_ranks = averaging.__call__ if averaging else lambda loss: loss

    def check_fusing(self) -> None:
        """The fused layers would pass over a hook, which may be added at any time."""
        self.can_fuse = type(self.policy.module) is Policy and architecture_of(self.policy.module) is not None

    def _new_replay_buffer(self, policies_in_run: int) -> ReplayBuffer:
        if self.policy.state_size:
            raise UsageError("A replay buffer keeps no recurrent state. Use a policy without `state_size`, or PPO.")
        return ReplayBuffer(self.layouts, self.settings.buffer, policies_in_run)

    def normalised(self, obs: Arrays) -> list[Tensor]:
        """The leaves of raw observations, on the device and as `policy.module` takes them."""
        if self._statistics_on_cpu:
            return [self.to_tensor(leaf.numpy()) for leaf in self.policy.normalise([*map(torch.from_numpy, obs)])]
        return self.policy.normalise([self.to_tensor(leaf) for leaf in obs])

    def set_learning_rate(self, progress: float) -> float:
        """Sets and returns `settings.lr`, or the present value of its schedule."""
        rate = learning_rate(self.settings, progress)
        for group in self.optimiser.param_groups:
            group["lr"] = rate
        return rate

    def descend(self, loss: Tensor) -> Tensor:
        """Takes one step of the optimiser, and returns the gradient's norm before clipping."""
        for weight in self.weights:
            weight.grad = None
        self._averaged_over_ranks(loss).backward()
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        norm = total_norm(gradients)
        if not math.isfinite(size := norm.item()) or not math.isfinite(loss.item()):
            raise not_finite(loss.item(), size)
        if size > (limit := getattr(self.settings, "max_grad_norm", math.inf)):
            multiply_in_place(gradients, norm.new_tensor(limit / size))
        self.optimiser.step()
        return norm


def mean_metrics(records: list[dict[str, Tensor]]) -> dict[str, float]:
    """The mean of each key over those of an update's minibatches that have it."""
    if not (counts := Counter(key for record in records for key in record)):
        return {}
    zero = torch.zeros(())
    values = [torch.as_tensor(record.get(key, zero)).detach() for record in records for key in counts]
    device = next((value.device for value in values if not value.is_cpu), "cpu")
    sums = torch.stack([value.to(device).reshape(()) for value in values]).view(len(records), -1).sum(0).cpu()
    return dict(zip(counts, (sums / torch.tensor(list(counts.values()))).tolist(), strict=True))
