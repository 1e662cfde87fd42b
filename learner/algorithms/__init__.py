"""The built-in algorithms, one to a file, and the public names that they and users' own algorithms are written with.

docs/reference/algorithm-api.md describes each name in `__all__`. The submodules are private.
"""

from rollmq.learner.algorithms.common.agent import Agent, mean_metrics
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
from rollmq.learner.algorithms.common.off_policy import (
    ContinuousActions,
    policy_params,
    polyak_update,
    replay_metrics,
    replay_minibatches,
)
from rollmq.learner.algorithms.common.on_policy import (
    estimate_advantages,
    evaluate_actions,
    shuffled_minibatches,
    standardise,
)
from rollmq.learner.policies.encoders import Encoder
from rollmq.learner.policies.networks import ActorOnlyPolicy
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError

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
    "estimate_advantages",
    "evaluate_actions",
    "mean_metrics",
    "policy_params",
    "polyak_update",
    "replay_metrics",
    "replay_minibatches",
    "shuffled_minibatches",
    "standardise",
]
