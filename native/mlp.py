"""An MLP's weights as the one flat array that the kernels take, and its forward pass."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollmq.native import _kernels

CACHE_LINE = 64


class Place(NamedTuple):
    """Where a tensor lies in a flat array, counted in floats."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, flat: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, np.float32, flat, 4 * self.start, [4 * stride for stride in self.strides])


def padded(width: int) -> int:
    return -(-width // _kernels.PAD) * _kernels.PAD


def mlp_size(widths: Sequence[int]) -> int:
    return sum((inputs + 1) * padded(outputs) for inputs, outputs in itertools.pairwise(widths))


def layer_places(widths: Sequence[int], start: int = 0) -> list[tuple[Place, Place]]:
    """Each layer's weights and its biases, in the shapes of `torch.nn.Linear`."""
    places = []
    for inputs, outputs in itertools.pairwise(widths):
        row = padded(outputs)
        places.append((Place(start, (outputs, inputs), (1, row)), Place(start + inputs * row, (outputs,), (1,))))
        start += (inputs + 1) * row
    return places


def aligned_zeros(size: int) -> np.ndarray:
    """Rows of weights that begin at a cache line load more quickly."""
    spare = np.zeros(size + CACHE_LINE // 4, np.float32)
    start = -spare.__array_interface__["data"][0] % CACHE_LINE // 4
    return spare[start : start + size]


def forward(
    widths: np.ndarray, relu: bool, weights: np.ndarray, features: np.ndarray, units: np.ndarray | None = None
) -> np.ndarray:
    outputs = np.empty((len(features), widths[-1]), np.float32)
    _kernels.forward(widths, relu, weights, features, outputs, units)
    return outputs
