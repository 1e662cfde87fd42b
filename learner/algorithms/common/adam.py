"""Adam on torch's fused kernel. `torch.optim` gives the same bits, but imports a compiler, which takes seconds."""

from typing import Any

import torch
from torch import Tensor

from rollmq.learner.algorithms.common.interface import ADAM_BETAS
from rollmq.learner.torch_internals import fused_adam_step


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
        by_dtype: dict[torch.dtype, list[Tensor]] = {}  # the kernel takes one dtype at a time
        for weight in self._weights:
            if weight.grad is not None:
                by_dtype.setdefault(weight.dtype, []).append(weight)
        for weights in by_dtype.values():
            states = [
                self.state.get(weight) or self.state.setdefault(weight, _initial_state(weight)) for weight in weights
            ]
            fused_adam_step(weights, states, self.param_groups[0]["lr"], ADAM_BETAS, self._eps)

    def state_dict(self) -> dict[str, Any]:
        return {"state": {i: self.state[weight] for i, weight in enumerate(self._weights) if weight in self.state}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state = {}
        for index, state in saved["state"].items():
            initial = self.state[self._weights[index]] = _initial_state(self._weights[index])
            for name, value in state.items():
                initial[name].copy_(value)


def _initial_state(weight: Tensor) -> dict[str, Tensor]:
    step = torch.zeros((), dtype=torch.float32, device=weight.device)
    return {"step": step, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
