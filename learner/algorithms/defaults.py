"""The settings and presets of the algorithms that both engines have. It needs no torch."""

from dataclasses import dataclass
from typing import Any

from rollmq.learner.algorithms.common.hyperparameters import (
    ActorCriticSettings,
    Count,
    Fraction,
    NonNegative,
    Positive,
    ReplaySettings,
    Schedule,
)

__all__ = ["A2C", "DQN", "IMPALA", "PPO", "PRESETS", "SAC"]


@dataclass(frozen=True)
class PPO(ActorCriticSettings):
    epochs: Count = 10
    minibatch: Count = 512
    clip: Positive = 0.2
    clip_schedule: Schedule = None
    final_clip: NonNegative | None = None
    target_kl: Positive | None = None


@dataclass(frozen=True)
class A2C(ActorCriticSettings):
    # One step on each batch leaves the critic far behind, so the advantages lean on it little.
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 1.0


@dataclass(frozen=True)
class IMPALA(ActorCriticSettings):
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 1.0
    ent_coef: NonNegative = 0.01
    minibatch: Count = 256


@dataclass(frozen=True)
class DQN(ReplaySettings):
    minibatch: Count = 128
    updates_per_step: Positive = 0.25
    n_step: Count = 3
    target_every: Count = 250
    final_epsilon: Fraction = 0.05
    explore_share: Fraction = 0.2

    def epsilon(self, progress: float) -> float:
        """The share of actions that are random."""
        exploration_left = max(1 - progress / self.explore_share, 0) if self.explore_share else 0
        return self.final_epsilon + (1 - self.final_epsilon) * exploration_left


@dataclass(frozen=True)
class SAC(ReplaySettings):
    max_grad_norm: Positive = 1e30
    tau: Fraction = 0.005
    initial_alpha: Positive = 1.0


PRESETS: dict[str, dict[str, Any]] = {
    "ppo": {
        # With normalised observations, about one seed in four lets the cart drift off the track again.
        "CartPole-v1": {"set": {"normalise_obs": False}},
        "Pendulum-v1": {"set": {"activation": "relu", "gamma": 0.97, "minibatch": 256}},
        "Acrobot-v1": {"steps": 200_000, "set": {"lr": 3e-3, "gamma": 0.99, "gae_lambda": 0.95, "epochs": 5}},
        "LunarLander-v3": {
            "steps": 1_000_000,
            "horizon": 256,
            "set": {"lr": 1e-3, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01, "epochs": 8, "minibatch": 512},
        },
        "HalfCheetah-v5": {
            "steps": 1_000_000,
            "horizon": 256,
            "set": {"lr": 1e-3, "gamma": 0.98, "gae_lambda": 0.92, "epochs": 10, "minibatch": 512},
        },
        "Hopper-v5": {
            "steps": 1_000_000,
            "horizon": 256,
            "set": {"lr": 1e-3, "gamma": 0.99, "gae_lambda": 0.95, "epochs": 10, "minibatch": 512},
        },
    },
    "a2c": {},
    # With the plain defaults, about one seed in four forgets what it has learned.
    "impala": {"CartPole-v1": {"steps": 200_000, "horizon": 32, "set": {"lr": 1e-3, "normalise_obs": False}}},
    "dqn": {
        "CartPole-v1": {
            "steps": 100_000,
            "envs": 8,
            "horizon": 32,
            "set": {
                "lr": 2e-3,
                "anneal_lr": True,
                "hidden": [64, 64],
                "normalise_obs": True,
                "updates_per_step": 0.0625,
                "n_step": 5,
                "target_every": 100,
            },
        }
    },
    "sac": {
        "Pendulum-v1": {
            "steps": 20_000,
            "envs": 4,
            "horizon": 25,
            "set": {
                "lr": 3e-3,
                "hidden": [64, 64],
                "minibatch": 128,
                "updates_per_step": 0.5,
                "n_step": 3,
                "gamma": 0.98,
            },
        }
    },
}
