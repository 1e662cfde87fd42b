"""Every use of a name that is private to torch. pyproject.toml caps torch's version, and each function has a test.

The public forms give the same bits, but cost a small network's update more time than its arithmetic does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def total_norm(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def multiply_in_place(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def lerp_in_place(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    torch._foreach_lerp_(tensors, ends, share)


def fused_adam_step(
    weights: list[Tensor], states: list[dict[str, Tensor]], lr: float, betas: tuple[float, float], eps: float
) -> None:
    """The weights share one dtype, and all have gradients. `states` are laid out as those of `torch.optim.Adam`."""
    gradients: list[Any] = [weight.grad for weight in weights]
    means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    torch._foreach_add_(steps, [steps[0].new_ones(())] * len(steps))  # a number would be wrapped for each
    options: dict[str, Any] = {"lr": lr, "beta1": betas[0], "beta2": betas[1], "eps": eps, "weight_decay": 0}
    torch._fused_adam_(weights, gradients, means, squares, (), steps, amsgrad=False, maximize=False, **options)


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's own forward and backward hooks."""
    kinds = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def own_weights(module: nn.Module) -> list[tuple[str, Tensor]]:
    """`named_parameters(recurse=False)`."""
    return [(name, value) for name, value in module._parameters.items() if value is not None]


def own_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """`named_buffers(recurse=False)`."""
    return [(name, value) for name, value in module._buffers.items() if value is not None]


def silence_onnx_log() -> None:
    torch._C._jit_set_onnx_log_enabled(False)
