"""Adam on torch's fused kernel. `torch.optim` gives the same bits, but imports a compiler, which takes seconds."""

from typing import Any

import torch
from torch import Tensor


class Adam:
    def __init__(self, weights: list[Tensor], lr: float, eps: float) -> None:
        if not lr >= 0:
            raise ValueError(f"the learning rate is {lr}")
        self._weights, self._eps = weights, eps
        self.param_groups: list[dict[str, Any]] = [{"params": weights, "lr": lr}]
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        groups: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}  # the kernel takes one dtype at a time
        for weight in self._weights:
            if (gradient := weight.grad) is not None:
                state = self.state.get(weight) or self.state.setdefault(weight, _blank(weight))
                parts = weight, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]
                groups.setdefault(weight.dtype, []).append(parts)
        options: dict[str, Any] = {"lr": self.param_groups[0]["lr"], "eps": self._eps, "beta1": 0.9, "beta2": 0.999}
        for group in groups.values():
            weights, gradients, means, squares, steps = zip(*group, strict=True)
            torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))  # a number would be wrapped for each
            torch._fused_adam_(
                weights, gradients, means, squares, (), steps, weight_decay=0, amsgrad=False, maximize=False, **options
            )

    def state_dict(self) -> dict[str, Any]:
        return {"state": {i: self.state[weight] for i, weight in enumerate(self._weights) if weight in self.state}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = {}
        for index, state in saved["state"].items():
            blank = self.state[self._weights[index]] = _blank(self._weights[index])
            for name, value in state.items():
                blank[name].copy_(value)


def _blank(weight: Tensor) -> dict[str, Tensor]:
    step = torch.zeros((), dtype=torch.float32, device=weight.device)
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
