"""Running statistics of observations and returns. Only the learner updates them, from the ordered batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollmq.learner.policy import is_image, state_size
from rollmq.schemas.spaces import Arrays, Layout

CLIP = 10.0


class Moments(nn.Module):
    """Chan's merge, in float64: a sum of squares would go negative for a large mean with a small spread."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, values: np.ndarray) -> None:
        if not len(values):
            return
        mean, variance = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        share = len(values) / (self.count.item() + len(values))
        wide = values.astype(np.float64)
        shift = wide.mean(0) - mean
        variance = (1 - share) * variance + share * wide.var(0) + share * (1 - share) * shift**2
        self.mean.copy_(torch.as_tensor(mean + share * shift))
        self.variance.copy_(torch.as_tensor(variance))
        self.count += len(values)

    def forward(self, values: Tensor) -> Tensor:
        kind = torch.float64 if values.dtype in (torch.float64, torch.int64) else torch.float32
        scale = (self.variance + 1e-8).rsqrt().to(kind)
        return ((values.to(kind) - self.mean.to(kind)) * scale).float().clamp(-CLIP, CLIP)


class Normalised(nn.Module):
    """A policy behind its observation normaliser. They are exported together, so that no consumer can forget it."""

    epsilon: Tensor | None  # as in GraphInfo

    def __init__(self, module: nn.Module, obs: Layout, enabled: bool) -> None:
        super().__init__()
        self.module, self._obs, self.state_size = module, obs, state_size(module)
        self.register_buffer("epsilon", None)
        self.squash = False
        wanted = [enabled and x.kind == "box" and not is_image(x) and x.path != ("action_mask",) for x in obs.leaves]
        self.moments = nn.ModuleList(
            Moments(x.shape) if on else nn.Identity() for x, on in zip(obs.leaves, wanted, strict=True)
        )

    def prepare(self, leaves: list[Tensor]) -> list[Tensor]:
        return [moments(leaf) for moments, leaf in zip(self.moments, leaves, strict=True)]

    def observe(self, leaves: Arrays) -> None:
        for moments, leaf in zip(self.moments, leaves, strict=True):
            if isinstance(moments, Moments):
                moments.update(leaf)

    def forward(self, obs: Any, *state: Tensor) -> Any:
        return self.module(self._obs.nest(self.prepare(self._obs.pick(obs))), *state)
