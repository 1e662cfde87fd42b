"""Orthogonal initialisation of layers."""

import math
from typing import Any

from torch import nn


def orthogonal_linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    return orthogonal_init(nn.Linear(inputs, outputs), gain)


def orthogonal_init(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
