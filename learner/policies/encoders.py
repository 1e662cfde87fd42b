"""From observations to features: the first part of every built-in network."""

from typing import Any

import torch
from torch import Tensor, nn

from rollmq.learner.policies.dtypes import like_weights
from rollmq.learner.policies.initialisation import orthogonal_init, orthogonal_linear
from rollmq.learner.policies.specification import image_geometry, needs_cnn
from rollmq.schemas.spaces.gymnasium_spaces import observation_layout
from rollmq.schemas.spaces.leaves import Leaf


class _FlatEncoder(nn.Module):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.scale, self.one_hot = 1 / 255 if leaf.is_image else 1.0, leaf.categorical
        self.width = leaf.feature_width
        if self.one_hot:
            for name, values in zip(("entries", "values"), leaf.one_hot_columns, strict=True):
                self.register_buffer(name, torch.tensor(values), persistent=False)
        self.size = leaf.size

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.ndim == 2 else x.reshape(-1, self.size)
        if self.one_hot:
            return (x.long().index_select(1, self.get_buffer("entries")) == self.get_buffer("values")).float()
        return x.float() if self.scale == 1.0 else x.float() * self.scale


class _ImageEncoder(nn.Module):
    """The network of Mnih et al. (2015). The shortest axis, first or last, is the colour; a stack's frames join it."""

    width = 512

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.colour_last, (self.rows, self.columns) = image_geometry(leaf)
        self.channels = leaf.size // (self.rows * self.columns)
        layers: list[nn.Module] = []
        channels, rows, columns = self.channels, self.rows, self.columns
        for out, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layers += [orthogonal_init(nn.Conv2d(channels, out, kernel, stride)), nn.ReLU()]
            channels, rows, columns = out, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), orthogonal_linear(channels * rows * columns, self.width), nn.ReLU()
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.colour_last:
            x = x.permute(*range(x.ndim - 3), x.ndim - 1, x.ndim - 3, x.ndim - 2)
        x = x.reshape(-1, self.channels, self.rows, self.columns).float() * (1 / 255)
        return self.layers(like_weights(x, self))


class Encoder(nn.Module):
    """From an observation to one row of `width` features. Large images go through a CNN, and labels become one-hot."""

    def __init__(self, observation_space: Any) -> None:
        super().__init__()
        obs = observation_layout(observation_space)
        parts = [_ImageEncoder(leaf) if needs_cnn(leaf) else _FlatEncoder(leaf) for leaf in obs.leaves]
        self._obs, self.parts = obs, nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)
        self.deep = all(isinstance(part, _ImageEncoder) for part in parts)  # so no more layers are needed

    def forward(self, obs: Any) -> Tensor:
        parts = [part(torch.as_tensor(x)) for part, x in zip(self.parts, self._obs.pick(obs), strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
