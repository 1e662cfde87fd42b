"""The settings that algorithms share, and the types that check them. `--set` changes any field."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from rollmq.learner.policies.specification import DEFAULT_ACTIVATION, DEFAULT_HIDDEN
from rollmq.schemas.errors import UsageError

Count = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Schedule = Literal["constant", "linear", "cosine"] | None


@dataclass(frozen=True)
class NetworkSettings:
    hidden: tuple[Count, ...] = DEFAULT_HIDDEN
    activation: Literal["tanh", "relu"] = DEFAULT_ACTIVATION
    recurrent: Literal["gru", "lstm"] | None = None
    normalise_obs: bool = True
    scale_actions: bool = True


@dataclass(frozen=True)
class ActorCriticSettings(NetworkSettings):
    lr: NonNegative = 3e-3
    anneal_lr: bool = True
    gamma: Fraction = 0.98
    gae_lambda: Fraction = 0.9
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive = 0.5
    normalise_reward: bool = True
    bptt: Count = 16
    lr_schedule: Schedule = None
    final_lr: NonNegative | None = None
    ent_coef_schedule: Schedule = None
    final_ent_coef: NonNegative | None = None


@dataclass(frozen=True)
class ReplaySettings(NetworkSettings):
    hidden: tuple[Count, ...] = (256, 256)
    activation: Literal["tanh", "relu"] = "relu"
    normalise_obs: bool = False
    lr: NonNegative = 3e-4
    anneal_lr: bool = False
    gamma: Fraction = 0.99
    max_grad_norm: Positive = 10.0
    buffer: Annotated[int, Meta(ge=2)] = 100_000
    warmup: Annotated[int, Meta(ge=0)] = 1000
    minibatch: Count = 256
    updates_per_step: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    n_step: Annotated[int, Meta(ge=1, le=1000)] = 1
    lr_schedule: Schedule = None
    final_lr: NonNegative | None = None

    def __post_init__(self) -> None:
        if self.warmup > self.buffer:
            raise UsageError(
                f"The warm-up of {self.warmup:,} steps is above the buffer's size of {self.buffer:,}, so it could "
                "never be held. Lower --set warmup, or raise --set buffer."
            )
        if self.recurrent:
            raise UsageError("A replay buffer keeps no recurrent state. Leave out --set recurrent, or use PPO.")
