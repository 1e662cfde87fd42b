"""How any policy is built and called, whether it is built in or is a user's own module."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from rollmq.schemas.errors import UsageError


class Output(NamedTuple):
    params: Tensor
    value: Any = None
    state: Any = None


def build_policy(factory: Callable[..., Any], observation_space: Any, action_space: Any) -> nn.Module:
    if not isinstance(module := factory(observation_space, action_space), nn.Module):
        raise UsageError(f"The policy's factory must return a torch.nn.Module, not a {type(module).__name__}.")
    return module


def state_size(module: nn.Module) -> int:
    return int(getattr(module, "state_size", 0))


def call(module: nn.Module, obs: Any, state: Tensor | None = None) -> Output:
    result = module(obs) if state is None else module(obs, state)
    parts = result if isinstance(result, tuple | list) else (result,)
    if not 1 <= len(parts) <= 3 or not isinstance(parts[0], Tensor) or (state is not None and len(parts) < 3):
        raise UsageError("A policy's forward returns params, (params, value) or, if recurrent, (params, value, state).")
    return Output(*parts)
