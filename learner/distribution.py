"""The distribution that a policy's parameters describe, in torch. Workers sample the same one in NumPy."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollmq.schemas.errors import UsageError
from rollmq.schemas.heads import Head, heads
from rollmq.schemas.spaces import Layout, describe, layout

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


def action_layout(action_space: Any) -> Layout:
    return (
        action_space if isinstance(action_space, Layout) else layout(describe(action_space, "action_space"), "action")
    )


class Distribution:
    """Independent heads over a batch of `params`. `mask` is the batch's `action_mask` column, if it has one."""

    def __init__(self, action_space: Any, params: Tensor, mask: Tensor | None = None) -> None:
        self._layout = action_layout(action_space)
        self._heads = heads(self._layout)
        if params.ndim != 2 or params.shape[1] != self._heads[-1].stop:
            raise UsageError(
                f"The action space needs params of shape (rows, {self._heads[-1].stop}), not {tuple(params.shape)}."
            )
        params = params if mask is None else params.masked_fill(~mask, -1e9)
        self._parts = [_parts(head, params) for head in self._heads]

    @staticmethod
    def width(action_space: Any) -> int:
        """How many parameters a policy must return for each row."""
        return heads(action_layout(action_space))[-1].stop

    def log_prob(self, action: Any) -> Tensor:
        terms = []
        for head, parts, value in zip(self._heads, self._parts, self._layout.pick(action), strict=True):
            value = torch.as_tensor(value, device=parts[0].device).reshape(-1, head.leaf.size)
            if head.leaf.kind == "box":
                mean, log_std = parts
                z = (value.to(mean.dtype) - mean) * torch.exp(-log_std)
                terms.append((-0.5 * z.square() - log_std - _HALF_LOG_TAU).sum(1))
            elif head.leaf.kind == "multi_binary":
                terms.append(functional.logsigmoid(torch.where(value > 0, parts[0], -parts[0])).sum(1))
            else:
                for column, (logs, low) in enumerate(zip(parts, head.leaf.low.ravel().tolist(), strict=True)):
                    terms.append(logs.gather(1, value[:, column, None].long() - low).squeeze(1))
        return _total(terms)

    def entropy(self) -> Tensor:
        terms = []
        for head, parts in zip(self._heads, self._parts, strict=True):
            if head.leaf.kind == "box":
                terms.append((parts[1] + (0.5 + _HALF_LOG_TAU)).sum(1))
            elif head.leaf.kind == "multi_binary":
                terms.append((functional.softplus(parts[0]) - parts[0] * parts[0].sigmoid()).sum(1))
            else:
                terms += [-(logs.exp() * logs).sum(1) for logs in parts]
        return _total(terms)

    def kl(self, other: "Distribution") -> Tensor:
        """KL(self || other)."""
        terms = []
        for head, p, q in zip(self._heads, self._parts, other._parts, strict=True):
            if head.leaf.kind == "box":
                spread = ((2 * p[1]).exp() + (p[0] - q[0]).square()) * (-2 * q[1]).exp()
                terms.append((q[1] - p[1] + 0.5 * (spread - 1)).sum(1))
            elif head.leaf.kind == "multi_binary":
                shift = functional.softplus(q[0]) - functional.softplus(p[0])
                terms.append((p[0].sigmoid() * (p[0] - q[0]) + shift).sum(1))
            else:
                terms += [(a.exp() * (a - b)).sum(1) for a, b in zip(p, q, strict=True)]
        return _total(terms)


def _parts(head: Head, params: Tensor) -> list[Tensor]:
    if head.leaf.kind in ("box", "multi_binary"):
        return list(params[:, head.start : head.stop].split(head.leaf.size, 1))
    whole = slice(0, params.shape[1])
    return [(params if choice == whole else params[:, choice]).log_softmax(1) for choice in head.choices]


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
