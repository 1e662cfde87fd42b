"""The distribution that a policy's parameters describe, in torch. Workers sample the same one in NumPy."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from rollmq.learner.policies.dtypes import HALVES
from rollmq.schemas.errors import UsageError
from rollmq.schemas.spaces.gymnasium_spaces import action_layout
from rollmq.schemas.spaces.heads import BernoulliHead, CategoricalHead, GaussianHead, Head

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


class Distribution:
    """Independent heads over a batch of `params`. `mask` is the batch's `action_mask` column, if it has one."""

    def __init__(self, action_space: Any, params: Tensor, mask: Tensor | None = None) -> None:
        self._layout, self._device = action_layout(action_space), params.device
        if params.ndim != 2 or params.shape[1] != self._layout.params_width:
            raise UsageError(
                f"The action space needs params of shape (rows, {self._layout.params_width}), "
                f"not {tuple(params.shape)}."
            )
        params = params.float() if params.dtype in HALVES else params  # or actions would be rounded to 16 bits
        params = params if mask is None else params.masked_fill(~mask, -1e9)
        self._heads = [_DISTRIBUTIONS[type(head)](head, params) for head in self._layout.heads]

    @staticmethod
    def width(action_space: Any) -> int:
        """How many parameters a policy must return for each row."""
        return action_layout(action_space).params_width

    def log_prob(self, action: Any) -> Tensor:
        terms = []
        for head, leaf, value in zip(self._heads, self._layout.leaves, self._layout.pick(action), strict=True):
            terms += head.log_prob(torch.as_tensor(value, device=self._device).reshape(-1, leaf.size))
        return _total(terms)

    def entropy(self) -> Tensor:
        return _total([term for head in self._heads for term in head.entropy()])

    def kl(self, other: "Distribution") -> Tensor:
        """KL(self || other)."""
        pairs = zip(self._heads, other._heads, strict=True)  # noqa: SLF001
        return _total([term for ours, theirs in pairs for term in ours.kl(theirs)])


class _HeadDistribution(Protocol):
    """Each method returns terms to be summed, with one number for each row."""

    def log_prob(self, value: Tensor) -> list[Tensor]: ...

    def entropy(self) -> list[Tensor]: ...

    def kl(self, other: Any) -> list[Tensor]: ...


class _Gaussian:
    def __init__(self, head: GaussianHead, params: Tensor) -> None:
        self.mean, self.log_std = params[:, head.columns].split(head.leaf.size, 1)

    def log_prob(self, value: Tensor) -> list[Tensor]:
        z = (value.to(self.mean.dtype) - self.mean) * torch.exp(-self.log_std)
        return [(-0.5 * z.square() - self.log_std - _HALF_LOG_TAU).sum(1)]

    def entropy(self) -> list[Tensor]:
        return [(self.log_std + (0.5 + _HALF_LOG_TAU)).sum(1)]

    def kl(self, other: "_Gaussian") -> list[Tensor]:
        spread = ((2 * self.log_std).exp() + (self.mean - other.mean).square()) * (-2 * other.log_std).exp()
        return [(other.log_std - self.log_std + 0.5 * (spread - 1)).sum(1)]


class _Categorical:
    def __init__(self, head: CategoricalHead, params: Tensor) -> None:
        self._leaf, whole = head.leaf, slice(0, params.shape[1])
        self.log_chances = [
            (params if choice == whole else params[:, choice]).log_softmax(1) for choice in head.choices
        ]

    def log_prob(self, value: Tensor) -> list[Tensor]:
        entries = enumerate(zip(self.log_chances, self._leaf.low.ravel().tolist(), strict=True))
        return [logs.gather(1, value[:, entry, None].long() - low).squeeze(1) for entry, (logs, low) in entries]

    def entropy(self) -> list[Tensor]:
        return [-(logs.exp() * logs).sum(1) for logs in self.log_chances]

    def kl(self, other: "_Categorical") -> list[Tensor]:
        return [(p.exp() * (p - q)).sum(1) for p, q in zip(self.log_chances, other.log_chances, strict=True)]


class _Bernoulli:
    def __init__(self, head: BernoulliHead, params: Tensor) -> None:
        self.logits = params[:, head.columns]

    def log_prob(self, value: Tensor) -> list[Tensor]:
        return [functional.logsigmoid(torch.where(value > 0, self.logits, -self.logits)).sum(1)]

    def entropy(self) -> list[Tensor]:
        return [(functional.softplus(self.logits) - self.logits * self.logits.sigmoid()).sum(1)]

    def kl(self, other: "_Bernoulli") -> list[Tensor]:
        shift = functional.softplus(other.logits) - functional.softplus(self.logits)
        return [(self.logits.sigmoid() * (self.logits - other.logits) + shift).sum(1)]


_DISTRIBUTIONS: dict[type[Head], Callable[[Any, Tensor], _HeadDistribution]] = {
    GaussianHead: _Gaussian,
    CategoricalHead: _Categorical,
    BernoulliHead: _Bernoulli,
}


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
