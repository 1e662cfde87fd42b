"""The built-in policies."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor, nn

from rollmq.learner.policies.action_scaling import BUFFER, ScalesActions, action_scale
from rollmq.learner.policies.distribution import Distribution
from rollmq.learner.policies.dtypes import has_half_precision, like_weights, widen_casts, widen_tensors
from rollmq.learner.policies.encoders import Encoder
from rollmq.learner.policies.fused_layers import fused
from rollmq.learner.policies.initialisation import orthogonal_linear
from rollmq.learner.policies.interface import Output
from rollmq.learner.policies.specification import ACTOR_GAIN, DEFAULT_ACTIVATION, DEFAULT_HIDDEN, log_std_limits
from rollmq.learner.torch_internals import hooks_of, own_weights
from rollmq.schemas.errors import UsageError
from rollmq.schemas.spaces.critic_only import check_keys, split
from rollmq.schemas.spaces.gymnasium_spaces import action_layout, describe, to_gym
from rollmq.schemas.spaces.heads import GaussianHead

CELLS = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}


class Architecture(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that it takes to build a built-in policy again."""

    kind: Literal["actor_critic", "direct", "in_units"]
    hidden: tuple[int, ...]
    activation: str
    recurrent: str | None
    critic_only: tuple[str, ...] = ()

    def build(self, *spaces: Any) -> nn.Module:
        options = msgspec.structs.asdict(self)
        return BUILT_IN[options.pop("kind")](*spaces, **options)


def architecture_of(module: Any) -> Architecture | None:
    """None for the user's own module, and for a built-in one whose layers were changed, patched or given hooks."""
    if type(module) not in BUILT_IN.values() or module._as_built != _structure(module):
        return None
    return module._architecture


def _structure(module: nn.Module) -> str:
    parts = list(module.modules())
    layers = [(type(part), len(hooks_of(part)), "forward" in vars(part)) for part in parts]
    weights = {id(weight): (weight.shape, weight.dtype) for part in parts for _, weight in own_weights(part)}
    return str([*layers, *weights.values()])


def widen_half_precision(module: nn.Module) -> bool:
    """Makes a module with 16-bit weights compute in float32, and says whether it had any.

    ONNX Runtime cannot multiply in bfloat16 on a CPU, and an optimiser's small steps vanish in 16 bits.
    """
    if found := has_half_precision(module):
        widen_tensors(module)
        if architecture_of(module) is None:
            widen_casts(module)
    return found


def _split_space(observation_space: Any, critic_only: Sequence[str]) -> tuple[tuple[str, ...], Any, Any]:
    """The keys, the space that the actor sees, and the space of the rest or None."""
    if not (keys := (critic_only,) if isinstance(critic_only, str) else tuple(map(str, critic_only))):
        return (), observation_space, None
    check_keys([obs := describe(observation_space, "observation_space", max_items=1)], keys)
    seen, hidden = split(obs, keys)
    return keys, to_gym(seen), hidden and to_gym(hidden)


class _Tower(nn.Module):
    def __init__(
        self, inputs: int, hidden: Sequence[int], activation: str, cell: str | None, outputs: int, gain: float
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in hidden:
            layers += [orthogonal_linear(inputs, width), ACTIVATIONS[activation]()]
            inputs = width
        self.body = nn.Sequential(*layers)
        self.cell = CELLS[cell](inputs, inputs) if cell else None
        self.state_size = inputs * {None: 0, "gru": 1, "lstm": 2}[cell]
        self.head = orthogonal_linear(inputs, outputs, gain)
        self._fusable = activation == "tanh" and bool(hidden)

    def forward(self, x: Tensor, state: Any, fuse: bool = False) -> tuple[Tensor, Any]:
        if fuse and self._fusable and x.is_cpu:
            layers: list[Any] = list(self.body)[::2]
            if self.cell is None:
                return fused(x, [*layers, self.head], len(layers)), state
            x = fused(x, layers, len(layers))
        else:
            x = self.body(like_weights(x, self))
        if self.cell:
            state = like_weights(state, self.cell)
        if isinstance(self.cell, nn.LSTMCell):
            half = self.state_size // 2
            x, memory = self.cell(x, (state[:, :half], state[:, half:]))
            state = torch.cat([x, memory], 1)
        elif self.cell:
            x = state = self.cell(x, state)
        return self.head(x), state


class Policy(ScalesActions):
    """An actor and a critic for any supported spaces. They share only the CNNs, which images of 36 pixels or more get.

    `policy(obs)` returns `(params, value)`. With `recurrent="gru"` or `"lstm"`, `policy(obs, state)` returns
    `(params, value, next_state)`. With `scale_actions`, it starts in the middle of a Box, with a spread to match.
    The keys `critic_only` of a Dict observation reach only the value, and neither the params nor the next state.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        activation: str = DEFAULT_ACTIVATION,
        recurrent: str | None = None,
        scale_actions: bool = True,
        critic_only: Sequence[str] = (),
    ) -> None:
        action = action_layout(action_space)
        super().__init__(action_scale(action) if scale_actions else None)
        if activation not in ACTIVATIONS or (recurrent is not None and recurrent not in CELLS):
            raise UsageError(f"`activation` is one of {list(ACTIVATIONS)}, and `recurrent` one of {list(CELLS)}.")
        keys, seen, unseen = _split_space(observation_space, critic_only)
        self._architecture = Architecture("actor_critic", tuple(map(int, hidden)), activation, recurrent, keys)
        self.encoder, self.critic_encoder = Encoder(seen), Encoder(unseen) if keys else None
        self._action = action
        features, hidden = self.encoder.width, () if self.encoder.deep else hidden
        # The actor gives logits and means. Standard deviations are free parameters, spliced in after each mean.
        self._sizes = [
            (head.leaf.size, True) if isinstance(head, GaussianHead) else (head.width, False)
            for head in self._action.heads
        ]
        self.log_std = nn.ParameterList([torch.zeros(size) for size, gaussian in self._sizes if gaussian])
        self.actor = _Tower(features, hidden, activation, recurrent, sum(size for size, _ in self._sizes), ACTOR_GAIN)
        self.critic_memory: _Tower | None = None
        if self.critic_encoder is None:
            self.critic = _Tower(features, hidden, activation, recurrent, 1, 1.0)
        else:
            if recurrent:  # whoever acts also carries the critic's memory on, and has only the actor's keys
                remembered = hidden[-1] if hidden else features
                self.critic_memory = _Tower(features, hidden, activation, recurrent, remembered, 1.0)
                features = remembered
            hidden = hidden if self.critic_encoder.deep else self._architecture.hidden
            self.critic = _Tower(features + self.critic_encoder.width, hidden, activation, None, 1, 1.0)
        self.state_size, self._as_built = 2 * self.actor.state_size, _structure(self)

    def forward(self, obs: Any, state: Tensor | None = None) -> tuple[Tensor, ...]:
        return self._forward(obs, state, fuse=False)

    def _forward(self, obs: Any, state: Tensor | None, fuse: bool) -> tuple[Tensor, ...]:
        if (state is None) != (self.state_size == 0):
            raise UsageError('A recurrent policy takes (obs, state), with batch["state"]; any other takes obs alone.')
        features = self.encoder(obs)
        half = self.actor.state_size
        params, actor_state = self.actor(features, None if state is None else state[:, :half], fuse)
        critic_state: Any = None if state is None else state[:, half:]
        if self.critic_memory is not None:
            features, critic_state = self.critic_memory(features, critic_state, fuse)
        if self.critic_encoder is not None:
            features = torch.cat([features, self.critic_encoder(obs)], 1)
        value, critic_state = self.critic(features, critic_state, fuse)
        if len(self.log_std):
            pieces, log_stds, start = [], iter(self.log_std), 0
            for size, gaussian in self._sizes:
                pieces.append(params[:, start : (start := start + size)])
                pieces += [next(log_stds).expand_as(pieces[-1])] if gaussian else []
            params = self._in_env_units(torch.cat(pieces, 1))
        return (
            (params, value.squeeze(1))
            if state is None
            else (params, value.squeeze(1), torch.cat([actor_state, critic_state], 1))
        )

    def distribution(self, params: Tensor, mask: Tensor | None = None) -> Distribution:
        return Distribution(self._action, params, mask)


def forward_fused(policy: Policy, obs: Any, state: Tensor | None) -> Output:
    """The forward pass of an unchanged `Policy` in an update. It is quicker, and has no second derivative."""
    return Output(*policy._forward(obs, state, fuse=True))


class ActorOnlyPolicy(ScalesActions):
    """One MLP that gives all the parameters, standard deviations too, and no value. They may also be Q-values."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        *,
        hidden: Sequence[int],
        activation: str,
        recurrent: None,
        critic_only: Sequence[str] = (),
    ) -> None:
        action = action_layout(action_space)
        super().__init__(action_scale(action))
        keys, seen, _ = _split_space(observation_space, critic_only)
        self._architecture = Architecture("direct", tuple(hidden), activation, recurrent, keys)
        self.encoder = Encoder(seen)
        hidden, width = () if self.encoder.deep else hidden, Distribution.width(action)
        self.tower = _Tower(self.encoder.width, hidden, activation, recurrent, width, ACTOR_GAIN)
        low, high = map(torch.tensor, log_std_limits(action))
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)
        self._clamps, self._as_built = bool(low.isfinite().any()), _structure(self)

    def forward(self, obs: Any) -> Tensor:
        params, _ = self.tower(self.encoder(obs), None)
        if not self._clamps:
            return params
        return self._in_env_units(params.clamp(self.get_buffer("low"), self.get_buffer("high")))


class _NoCritic(nn.Module):
    def forward(self, features: Tensor, state: Any, fuse: bool) -> tuple[Tensor, Any]:
        return features.new_zeros(len(features), 1), state


class CriticFreePolicy(Policy):
    """MAML's, whose baseline is fitted to each task."""

    def __init__(self, *spaces: Any, **options: Any) -> None:
        super().__init__(*spaces, **options)
        self._architecture = msgspec.structs.replace(self._architecture, kind="in_units")
        self.add_module("critic", _NoCritic())
        self.register_buffer(BUFFER, self.env_units, persistent=False)  # MAML's checkpoints do not hold it
        self._as_built = _structure(self)

    def _stop_scaling(self) -> None:
        """A fixed inner rate only suits a fixed scale, so entries with two bounds keep theirs."""
        self.env_units = action_scale(self._action, bounded_only=True)


BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "actor_critic": Policy,
    "direct": ActorOnlyPolicy,
    "in_units": CriticFreePolicy,
}
