"""From observations to features: the first part of every built-in network."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollmq.learner.policies.dtypes import like_weights
from rollmq.learner.policies.initialisation import orthogonal_init, orthogonal_linear
from rollmq.learner.policies.specification import image_geometry, needs_cnn, require_features
from rollmq.schemas.spaces.gymnasium_spaces import observation_layout
from rollmq.schemas.spaces.layout import Part
from rollmq.schemas.spaces.leaves import Leaf, TextLeaf
from rollmq.schemas.spaces.sequences import SequenceLayout

ITEM_WIDTH = 64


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


class _SequenceEncoder(nn.Module):
    """One MLP reads each item, as in Deep Sets (Zaheer et al. 2017). It gives their mean, maximum and number.

    No weight depends on the limit, and an empty sequence gives zeros.
    """

    def __init__(self, sequence: SequenceLayout) -> None:
        super().__init__()
        leaves = sequence.item.leaves
        self._read = {index: leaf.size for index, leaf in enumerate(leaves) if not isinstance(leaf, TextLeaf)}
        self.parts = nn.ModuleList(_FlatEncoder(leaves[index]) for index in self._read)
        self.width = 1 + 2 * ITEM_WIDTH * bool(self._read)
        if self._read:
            first = orthogonal_linear(sequence.item.feature_width, ITEM_WIDTH)
            self.layers = nn.Sequential(first, nn.ReLU(), orthogonal_linear(ITEM_WIDTH, ITEM_WIDTH), nn.ReLU())

    def forward(self, present: Tensor, *leaves: Tensor) -> Tensor:
        count = present.float().sum(1, keepdim=True)
        if not self._read:
            return (count + 1).log()
        read = zip(self.parts, self._read.items(), strict=True)
        flat = [part(leaves[index].reshape(-1, size)) for part, (index, size) in read]
        present, items = present.unsqueeze(2), torch.cat(flat, 1)
        items = torch.where(present, items.reshape(-1, present.shape[1], items.shape[1]), 0.0)
        # After the ReLU nothing is below 0, so the zeros of the padding never win the maximum.
        features = self.layers(like_weights(items, self)) * present
        return torch.cat([features.sum(1) / count.clamp(min=1), features.amax(1), (count + 1).log()], 1)


def _encoder_of(part: Part) -> Any:
    if isinstance(part, SequenceLayout):
        return _SequenceEncoder(part)
    return _ImageEncoder(part) if needs_cnn(part) else _FlatEncoder(part)


def _as_tensor(values: Any) -> Any:
    """The strings of a batch stay as they are, because nothing reads them."""
    return values if isinstance(values, np.ndarray) and values.dtype.kind == "U" else torch.as_tensor(values)


class Encoder(nn.Module):
    """From an observation to one row of `width` features. Large images go through a CNN, and labels become one-hot.

    A sequence is pooled over its items, and a text is not read.
    """

    def __init__(self, observation_space: Any) -> None:
        super().__init__()
        require_features(obs := observation_layout(observation_space))
        read = [(part, span) for part, span in obs.spans if not isinstance(part, TextLeaf)]
        parts = [_encoder_of(part) for part, _ in read]
        self._spans = [(span.start, span.stop) for _, span in read]
        self._obs, self.parts = obs, nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)
        self.deep = all(isinstance(part, _ImageEncoder) for part in parts)  # so no more layers are needed

    def forward(self, obs: Any) -> Tensor:
        leaves = self._obs.pick(obs)
        parts = [
            part(*map(_as_tensor, leaves[start:stop]))
            for part, (start, stop) in zip(self.parts, self._spans, strict=True)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
