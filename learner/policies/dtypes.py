"""Stand-ins for the dtypes that torch, NumPy or ONNX Runtime can hardly compute with."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

HALVES = torch.float16, torch.bfloat16
_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}


def widened(obs: Any) -> Any:
    """A leaf of an observation, as a module gets it."""
    return obs.to(_WIDER[obs.dtype]) if getattr(obs, "dtype", None) in _WIDER else obs


def like_weights(x: Tensor, module: nn.Module) -> Tensor:
    dtype = next(module.parameters(), x).dtype
    return x.to(dtype) if dtype != x.dtype and dtype.is_floating_point else x


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def has_half_precision(module: nn.Module) -> bool:
    return any(weight.dtype in HALVES for weight in module.parameters()) or any(
        buffer.dtype == torch.bfloat16 for buffer in module.buffers()
    )


def widen_tensors(module: nn.Module) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in HALVES:
            tensor.grad, tensor.data = None, tensor.data.float()


def widen_casts(module: nn.Module) -> None:
    """From now on its forward gets float32 wherever it asks for 16 bits."""
    module.forward = functools.partial(_in_float32, module.forward)  # deepcopy binds this to the copy


def _in_float32(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Float32Mode():
        return forward(*args, **kwargs)


class _Float32Mode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("half", "bfloat16"):
            return args[0].float()
        written = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))  # so it cannot be a copy
        args = (*args[:written], *map(_as_float32, args[written:]))
        return function(*args, **{key: _as_float32(value) for key, value in (kwargs or {}).items()})


def _as_float32(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in HALVES:
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value
