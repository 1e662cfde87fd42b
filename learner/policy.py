"""The built-in policies, and how any policy is called. docs/sampler.md has the contract for users' own."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from rollmq.learner.distribution import Distribution, action_layout
from rollmq.learner.fused import fused
from rollmq.schemas.errors import UsageError
from rollmq.schemas.heads import heads, ranges
from rollmq.schemas.spaces import Layout, Leaf, describe, layout

CELLS = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}
LOG_STD_RANGE = -10.0, 2.0


ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class Output(NamedTuple):
    params: Tensor
    value: Any = None
    state: Any = None


class Design(msgspec.Struct, frozen=True):
    """All that it takes to build a built-in policy again."""

    kind: Literal["actor_critic", "direct", "in_units"]
    hidden: tuple[int, ...]
    activation: str
    recurrent: str | None

    def build(self, *spaces: Any) -> nn.Module:
        return BUILT_IN[self.kind](*spaces, hidden=self.hidden, activation=self.activation, recurrent=self.recurrent)


def design_of(module: Any) -> Design | None:
    """None for the user's own module, and for a built-in one whose layers were changed or given hooks."""
    if type(module) not in BUILT_IN.values() or module._as_built != _outline(module):
        return None
    return module._design


def _outline(module: nn.Module) -> str:
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    layers = [(type(part), sum(len(getattr(part, name)) for name in hooks)) for part in module.modules()]
    return str([*layers, *((weight.shape, weight.dtype) for weight in module.parameters())])


def built_by(factory: Callable[..., Any], observation_space: Any, action_space: Any) -> nn.Module:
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


def is_image(leaf: Leaf) -> bool:
    return leaf.kind == "box" and leaf.dtype == "uint8" and len(leaf.shape) >= 2 and bool((leaf.high == 255).all())


def _linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    return _orthogonal(nn.Linear(inputs, outputs), gain)


def _orthogonal(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class _Flat(nn.Module):
    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.scale, self.one_hot = 1 / 255 if is_image(leaf) else 1.0, "discrete" in leaf.kind
        self.width = sum(leaf.counts) if self.one_hot else leaf.size
        if self.one_hot:
            counts, lows = torch.tensor(leaf.counts), leaf.low.ravel().tolist()
            self.register_buffer("entries", torch.repeat_interleave(counts), persistent=False)
            values = [torch.arange(low, low + count) for low, count in zip(lows, leaf.counts, strict=True)]
            self.register_buffer("values", torch.cat(values), persistent=False)
        self.size = leaf.size

    def forward(self, x: Tensor) -> Tensor:
        x = x if x.ndim == 2 else x.reshape(-1, self.size)
        if self.one_hot:
            return (x.long().index_select(1, self.get_buffer("entries")) == self.get_buffer("values")).float()
        return x.float() if self.scale == 1.0 else x.float() * self.scale


class _Pixels(nn.Module):
    """The network of Mnih et al. (2015). The shortest axis, first or last, is the colour; a stack's frames join it."""

    width = 512

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.colour_last, (self.rows, self.columns) = self.geometry(leaf)
        self.channels = leaf.size // (self.rows * self.columns)
        layers: list[nn.Module] = []
        channels, rows, columns = self.channels, self.rows, self.columns
        for out, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layers += [_orthogonal(nn.Conv2d(channels, out, kernel, stride)), nn.ReLU()]
            channels, rows, columns = out, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
        self.layers = nn.Sequential(*layers, nn.Flatten(), _linear(channels * rows * columns, self.width), nn.ReLU())

    @staticmethod
    def geometry(leaf: Leaf) -> tuple[bool, tuple[int, ...]]:
        colour_last = len(leaf.shape) > 2 and leaf.shape[-1] < leaf.shape[-3]
        return colour_last, leaf.shape[-3:-1] if colour_last else leaf.shape[-2:]

    @classmethod
    def suits(cls, leaf: Leaf) -> bool:
        return is_image(leaf) and min(cls.geometry(leaf)[1]) >= 36

    def forward(self, x: Tensor) -> Tensor:
        if self.colour_last:
            x = x.permute(*range(x.ndim - 3), x.ndim - 1, x.ndim - 3, x.ndim - 2)
        return self.layers(x.reshape(-1, self.channels, self.rows, self.columns).float() * (1 / 255))


class Encoder(nn.Module):
    """From an observation to one row of features."""

    def __init__(self, obs: Layout) -> None:
        super().__init__()
        parts = [_Pixels(leaf) if _Pixels.suits(leaf) else _Flat(leaf) for leaf in obs.leaves]
        self._obs, self.parts = obs, nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)
        self.deep = all(isinstance(part, _Pixels) for part in parts)  # so no more layers are needed

    def forward(self, obs: Any) -> Tensor:
        parts = [part(torch.as_tensor(x)) for part, x in zip(self.parts, self._obs.pick(obs), strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class _Tower(nn.Module):
    def __init__(
        self, inputs: int, hidden: Sequence[int], activation: str, cell: str | None, outputs: int, gain: float
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in hidden:
            layers += [_linear(inputs, width), ACTIVATIONS[activation]()]
            inputs = width
        self.body = nn.Sequential(*layers)
        self.cell = CELLS[cell](inputs, inputs) if cell else None
        self.state_size = inputs * {None: 0, "gru": 1, "lstm": 2}[cell]
        self.head = _linear(inputs, outputs, gain)
        self._fusable = activation == "tanh" and bool(hidden)

    def forward(self, x: Tensor, state: Any, fuse: bool = False) -> tuple[Tensor, Any]:
        if fuse and self._fusable and x.is_cpu:
            layers: list[Any] = list(self.body)[::2]
            if self.cell is None:
                return fused(x, [*layers, self.head], len(layers)), state
            x = fused(x, layers, len(layers))
        else:
            x = self.body(x)
        if isinstance(self.cell, nn.LSTMCell):
            half = self.state_size // 2
            x, memory = self.cell(x, (state[:, :half], state[:, half:]))
            state = torch.cat([x, memory], 1)
        elif self.cell:
            x = state = self.cell(x, state)
        return self.head(x), state


class Policy(nn.Module):
    """An actor and a critic for any supported spaces. They share only the CNNs, which images of 36 pixels or more get.

    `policy(obs)` returns `(params, value)`. With `recurrent="gru"` or `"lstm"`, `policy(obs, state)` returns
    `(params, value, next_state)`.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: str = "tanh",
        recurrent: str | None = None,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS or (recurrent is not None and recurrent not in CELLS):
            raise UsageError(f"`activation` is one of {list(ACTIVATIONS)}, and `recurrent` one of {list(CELLS)}.")
        self._design = Design("actor_critic", tuple(map(int, hidden)), activation, recurrent)
        self.encoder = Encoder(layout(describe(observation_space, "observation_space"), "obs"))
        self._action = action_layout(action_space)
        features, hidden = self.encoder.width, () if self.encoder.deep else hidden
        # The actor gives logits and means. Standard deviations are free parameters, spliced in after each mean.
        self._sizes = [
            (h.leaf.size, True) if h.leaf.kind == "box" else (h.stop - h.start, False) for h in heads(self._action)
        ]
        self.log_std = nn.ParameterList([torch.zeros(size) for size, box in self._sizes if box])
        self.actor = _Tower(features, hidden, activation, recurrent, sum(size for size, _ in self._sizes), 0.01)
        self.critic = _Tower(features, hidden, activation, recurrent, 1, 1.0)
        self.state_size, self._as_built = 2 * self.actor.state_size, _outline(self)

    def forward(self, obs: Any, state: Tensor | None = None) -> tuple[Tensor, ...]:
        return self._forward(obs, state, fuse=False)

    def _forward(self, obs: Any, state: Tensor | None, fuse: bool) -> tuple[Tensor, ...]:
        """Only our own updates fuse, as users may want autocast or second derivatives."""
        if (state is None) != (self.state_size == 0):
            raise UsageError('A recurrent policy takes (obs, state), with batch["state"]; any other takes obs alone.')
        features = self.encoder(obs)
        half = self.actor.state_size
        params, acting = self.actor(features, None if state is None else state[:, :half], fuse)
        value, judging = self.critic(features, None if state is None else state[:, half:], fuse)
        if len(self.log_std):
            pieces, spreads, start = [], iter(self.log_std), 0
            for size, box in self._sizes:
                pieces.append(params[:, start : (start := start + size)])
                pieces += [next(spreads).expand_as(pieces[-1])] if box else []
            params = torch.cat(pieces, 1)
        return (
            (params, value.squeeze(1)) if state is None else (params, value.squeeze(1), torch.cat([acting, judging], 1))
        )

    def distribution(self, params: Tensor, mask: Tensor | None = None) -> Distribution:
        return Distribution(self._action, params, mask)


class Direct(nn.Module):
    """One tower that gives all the parameters, standard deviations too, and no value."""

    def __init__(
        self, observation_space: Any, action_space: Any, *, hidden: Sequence[int], activation: str, recurrent: None
    ) -> None:
        super().__init__()
        self._design = Design("direct", tuple(hidden), activation, recurrent)
        self.encoder = Encoder(layout(describe(observation_space, "observation_space"), "obs"))
        action = action_layout(action_space)
        hidden, width = () if self.encoder.deep else hidden, Distribution.width(action)
        self.tower = _Tower(self.encoder.width, hidden, activation, recurrent, width, 0.01)
        low, high = torch.full((width,), -torch.inf), torch.full((width,), torch.inf)
        for head in heads(action):
            if head.leaf.kind == "box":
                spreads = slice(head.start + head.leaf.size, head.stop)
                low[spreads], high[spreads] = LOG_STD_RANGE
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)
        self._clamps, self._as_built = bool(low.isfinite().any()), _outline(self)

    def forward(self, obs: Any) -> Tensor:
        params, _ = self.tower(self.encoder(obs), None)
        return params.clamp(self.get_buffer("low"), self.get_buffer("high")) if self._clamps else params


class _NoCritic(nn.Module):
    def forward(self, features: Tensor, state: Any, fuse: bool) -> tuple[Tensor, Any]:
        return features.new_zeros(len(features), 1), state


class InUnits(Policy):
    """MAML's. A fixed inner rate only suits a fixed scale, so a bounded Box is steered in halves of its range."""

    def __init__(self, *spaces: Any, **options: Any) -> None:
        super().__init__(*spaces, **options)
        self._design = msgspec.structs.replace(self._design, kind="in_units")
        self.add_module("critic", _NoCritic())  # the baseline is fitted to each task
        width = Distribution.width(self._action)
        scale, shift = np.ones(width, np.float32), np.zeros(width, np.float32)
        for head in heads(self._action):
            if head.leaf.kind == "box":
                _, middle, half = ranges(head.leaf)
                scale[head.start : head.start + len(half)] = half
                shift[head.start : head.stop] = np.concatenate([middle, np.log(half)])
        self.register_buffer("scale", torch.from_numpy(scale), persistent=False)
        self.register_buffer("shift", torch.from_numpy(shift), persistent=False)
        self._as_built = _outline(self)

    def forward(self, obs: Any, state: Tensor | None = None) -> tuple[Tensor, ...]:
        params, value = super().forward(obs)
        return params * self.get_buffer("scale") + self.get_buffer("shift"), value


BUILT_IN: dict[str, Callable[..., nn.Module]] = {"actor_critic": Policy, "direct": Direct, "in_units": InUnits}
