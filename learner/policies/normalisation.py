"""Running statistics of observations and returns. Only the learner updates them, from the ordered batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollmq.learner.policies.dtypes import widened
from rollmq.learner.policies.interface import state_size
from rollmq.learner.policies.specification import CLIP, VARIANCE_FLOOR, is_normalised, merge_moments
from rollmq.learner.training.ranks.process_group import SINGLE_PROCESS, ProcessGroup
from rollmq.schemas.spaces.layout import Arrays, Layout


class Moments(nn.Module):
    """A running mean and variance, in float64. Calling it standardises and clips."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, values: np.ndarray, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        wide = values.astype(np.float64)
        own = (len(values), wide.mean(0).tobytes(), wide.var(0).tobytes()) if len(values) else None
        for count, *moments in filter(None, process_group.gather(own)):
            self._merge(count, *(np.frombuffer(data).reshape(self.mean.shape) for data in moments))

    def _merge(self, count: int, new_mean: np.ndarray, new_variance: np.ndarray) -> None:
        old = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        mean, variance = merge_moments(*old, new_mean, new_variance, share=count / (self.count.item() + count))
        self.mean.copy_(torch.as_tensor(mean))
        self.variance.copy_(torch.as_tensor(variance))
        self.count += count

    def forward(self, values: Tensor) -> Tensor:
        kind = torch.float64 if values.dtype in (torch.float64, torch.int64) else torch.float32
        scale = (self.variance + VARIANCE_FLOOR).rsqrt().to(kind)
        return ((values.to(kind) - self.mean.to(kind)) * scale).float().clamp(-CLIP, CLIP)


class Normalised(nn.Module):
    """A policy behind its observation normaliser. They are exported together, so that no consumer can forget it."""

    epsilon: Tensor | None  # as in GraphInfo

    def __init__(self, module: nn.Module, obs: Layout, enabled: bool) -> None:
        super().__init__()
        self.module, self._obs, self.state_size = module, obs, state_size(module)
        self.register_buffer("epsilon", None)
        self.enabled, self.squash = enabled, False
        self.moments = nn.ModuleList(
            # The items of a sequence share their statistics.
            Moments(leaf.shape[leaf.in_sequence :]) if enabled and is_normalised(leaf) else nn.Identity()
            for leaf in obs.leaves
        )

    def normalise(self, leaves: list[Tensor]) -> list[Tensor]:
        result = [moments(widened(leaf)) for moments, leaf in zip(self.moments, leaves, strict=True)]
        for index, mask in self._obs.masks.items():
            if isinstance(self.moments[index], Moments):  # padding stays zero
                present = leaves[mask][(..., *[None] * (result[index].ndim - 2))]
                result[index] = torch.where(present, result[index], 0.0)
        return result

    def update_statistics(self, leaves: Arrays, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        masks = self._obs.masks
        for index, (moments, leaf) in enumerate(zip(self.moments, leaves, strict=True)):
            if isinstance(moments, Moments):
                moments.update(leaf[leaves[masks[index]]] if index in masks else leaf, process_group)

    def forward(self, obs: Any, *state: Tensor) -> Any:
        return self.module(self._obs.nest(self.normalise(self._obs.pick(obs))), *state)
