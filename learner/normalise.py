"""Running statistics of observations and returns. Only the learner updates them, from the ordered batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollmq.learner.policy import is_image, state_size
from rollmq.learner.team import ALONE, Team
from rollmq.schemas.rows import MASK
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

    def update(self, values: np.ndarray, team: Team = ALONE) -> None:
        wide = values.astype(np.float64)
        own = (len(values), wide.mean(0).tobytes(), wide.var(0).tobytes()) if len(values) else None
        for count, *moments in filter(None, team.gather(own)):
            self._merge(count, *(np.frombuffer(data).reshape(self.mean.shape) for data in moments))

    def _merge(self, count: int, new_mean: np.ndarray, new_variance: np.ndarray) -> None:
        mean, variance = self.mean.cpu().numpy(), self.variance.cpu().numpy()
        share, shift = count / (self.count.item() + count), new_mean - mean
        variance = (1 - share) * variance + share * new_variance + share * (1 - share) * shift**2
        self.mean.copy_(torch.as_tensor(mean + share * shift))
        self.variance.copy_(torch.as_tensor(variance))
        self.count += count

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
        self.enabled, self.squash = enabled, False
        wanted = [enabled and x.kind == "box" and not is_image(x) and x.path != (MASK,) for x in obs.leaves]
        self.moments = nn.ModuleList(
            Moments(x.shape) if on else nn.Identity() for x, on in zip(obs.leaves, wanted, strict=True)
        )

    def prepare(self, leaves: list[Tensor]) -> list[Tensor]:
        return [moments(leaf) for moments, leaf in zip(self.moments, leaves, strict=True)]

    def observe(self, leaves: Arrays, team: Team = ALONE) -> None:
        for moments, leaf in zip(self.moments, leaves, strict=True):
            if isinstance(moments, Moments):
                moments.update(leaf, team)

    def forward(self, obs: Any, *state: Tensor) -> Any:
        return self.module(self._obs.nest(self.prepare(self._obs.pick(obs))), *state)
