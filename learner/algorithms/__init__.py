"""The built-in algorithms, one to a file, and the public names that they and users' own algorithms are written with.

docs/reference/algorithm-api.md describes each name in `__all__`. The other submodules are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rollmq.learner.algorithms import defaults
from rollmq.learner.algorithms.common.hyperparameters import (
    ActorCriticSettings,
    Count,
    Fraction,
    NetworkSettings,
    NonNegative,
    Positive,
    ReplaySettings,
)
from rollmq.learner.algorithms.common.interface import Algorithm, Context, SamplingNeeds
from rollmq.learner.algorithms.common.schedules import excess_kl, replay_metrics, scheduled_values, shuffled_minibatches
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError

if TYPE_CHECKING:
    from rollmq.learner.algorithms.common.agent import Agent, mean_metrics
    from rollmq.learner.algorithms.common.off_policy import (
        ContinuousActions,
        policy_params,
        polyak_update,
        replay_minibatches,
    )
    from rollmq.learner.algorithms.common.on_policy import estimate_advantages, evaluate_actions, standardise
    from rollmq.learner.policies.encoders import Encoder
    from rollmq.learner.policies.networks import ActorOnlyPolicy

__all__ = [
    "ActorCriticSettings",
    "ActorOnlyPolicy",
    "Agent",
    "Algorithm",
    "Batch",
    "Context",
    "ContinuousActions",
    "Count",
    "Encoder",
    "Fraction",
    "NetworkSettings",
    "NonNegative",
    "Positive",
    "ReplaySettings",
    "SamplingNeeds",
    "UsageError",
    "defaults",
    "estimate_advantages",
    "evaluate_actions",
    "excess_kl",
    "mean_metrics",
    "policy_params",
    "polyak_update",
    "replay_metrics",
    "replay_minibatches",
    "scheduled_values",
    "shuffled_minibatches",
    "standardise",
]

# Imported on first use, so that a run on the native engine never loads torch.
_NEED_TORCH = {
    "algorithms.common.agent": ("Agent", "mean_metrics"),
    "algorithms.common.off_policy": ("ContinuousActions", "policy_params", "polyak_update", "replay_minibatches"),
    "algorithms.common.on_policy": ("estimate_advantages", "evaluate_actions", "standardise"),
    "policies.encoders": ("Encoder",),
    "policies.networks": ("ActorOnlyPolicy",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NEED_TORCH.items():
        if name in names:
            return getattr(importlib.import_module(f"rollmq.learner.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
