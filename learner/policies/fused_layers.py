"""Linear layers with tanh between them, as one node of torch's graph.

On a CPU, a small network's update goes mostly into autograd's bookkeeping and into fresh memory for each result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_MINUS_ONE = torch.tensor(-1.0)
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def fused(x: Tensor, layers: Sequence[nn.Linear], hidden: int) -> Tensor:
    """A tanh follows each of the first `hidden` layers. The result has no second derivative."""
    return _Layers.apply(x, hidden, *(tensor for layer in layers for tensor in (layer.weight, layer.bias)))


def _tanh_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.shape[0] * weight.shape[0] <= 8192:
        return nn.functional.linear(x, weight, bias).tanh_()
    # torch's tanh can take longer than the product before it, and 2 sigmoid(2x) - 1 is far quicker.
    y = torch.addmm(bias, x, weight.t(), beta=2, alpha=2).sigmoid_()
    return torch.add(_MINUS_ONE, y, alpha=2, out=y)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, hidden: int, *tensors: Tensor) -> Tensor:
        values, weights = [x], tensors[::2]
        for index, (weight, bias) in enumerate(zip(weights, tensors[1::2], strict=True)):
            values.append((_tanh_layer if index < hidden else nn.functional.linear)(values[-1], weight, bias))
        ctx.hidden = hidden
        ctx.save_for_backward(*weights, *values)
        return values[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights, values, found = saved[: len(saved) // 2], saved[len(saved) // 2 :], []
        if ctx.hidden == len(weights):
            gradient = gradient.clone()  # it is about to be overwritten, and is not ours
        for index in reversed(range(len(weights))):
            if index < ctx.hidden:
                _tanh_backward(gradient, values[index + 1], grad_input=gradient)
            found += [gradient.sum(0), gradient.t().mm(values[index])]
            gradient = gradient.mm(weights[index]) if index or ctx.needs_input_grad[0] else None
        return gradient, None, *reversed(found)
