"""Puts a built-in network's Gaussians into the env's units, so that outputs near 0 cover the range of a Box."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from rollmq.learner.policies.specification import env_units
from rollmq.schemas.spaces.layout import Layout

log = logging.getLogger("rollmq")

BUFFER = "env_units"


def action_scale(action: Layout, bounded_only: bool = False) -> Tensor | None:
    return None if (units := env_units(action, bounded_only)) is None else torch.from_numpy(units)


class ScalesActions(nn.Module):
    """The scale is in the `state_dict`, and one that has none was made without it. So weights keep their meaning."""

    env_units: Tensor | None

    def __init__(self, scale: Tensor | None) -> None:
        super().__init__()
        self.register_buffer(BUFFER, scale)

    def _stop_scaling(self) -> None:
        self.env_units = None

    def _in_env_units(self, params: Tensor) -> Tensor:
        return params if (scale := self.env_units) is None else params * scale[0] + scale[1]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict, *rest: Any) -> None:
        if prefix + BUFFER in state:
            if self.env_units is None:
                self.env_units = state[prefix + BUFFER].to(next(self.parameters()).device, copy=True)
        elif self.env_units is not None and BUFFER in self.state_dict():
            # A part of the weights says nothing of the scale, and nor do the tensors of `named_parameters`.
            given = [state.get(prefix + name) for name, _ in self.named_parameters() if not name.startswith("critic.")]
            if all(isinstance(weight, Tensor) and not weight.requires_grad for weight in given):
                if not metadata:  # which only a true `state_dict` has
                    log.warning("These weights come without %s, so the policy no longer scales its actions", BUFFER)
                self._stop_scaling()
            else:
                state[prefix + BUFFER] = self.env_units
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def stop_scaling(module: nn.Module) -> None:
    """In every built-in network within the module, such as a target network or a part of the user's own."""
    for part in module.modules():
        if isinstance(part, ScalesActions):
            part._stop_scaling()  # noqa: SLF001
