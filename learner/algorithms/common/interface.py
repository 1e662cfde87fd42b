"""The one interface through which built-in algorithms and users' files are loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error

if TYPE_CHECKING:
    from torch import Tensor, nn

ADAM_BETAS = 0.9, 0.999
OPTIMISER_EPSILON = 1e-5


def default_network(*spaces: Any, **options: Any) -> "nn.Module":
    from rollmq.learner.policies.networks import Policy  # late, as the native engine has no use for torch

    return Policy(*spaces, **options)


def default_optimiser(weights: list["Tensor"], settings: Any) -> Any:
    from rollmq.learner.algorithms.common.adam import Adam

    return Adam(weights, settings.lr, eps=OPTIMISER_EPSILON)


@dataclass(frozen=True)
class Context:
    """What an update may use besides its batch."""

    progress: float  # the share of the run that is done, from 0 to 1
    rng: np.random.Generator
    tasks: int  # how many the batch was sampled with
    sample: Callable[[list["nn.Module"]], Batch]  # collects another batch of these tasks, with a policy for each
    lagged: bool = False  # the run's batches may come from older weights


@dataclass(frozen=True, kw_only=True)
class SamplingNeeds:
    """What an algorithm needs of sampling. The default is batches of steps, in any sampling mode."""

    replay_buffer: bool = False  # the agent gets one; the settings must derive from `ReplaySettings`
    episodes_per_task: int = 0  # batches are so many whole episodes of each task, so the run needs tasks
    samples_in_update: bool = False  # `update` calls `context.sample`, so nothing may be sampled ahead


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """A file declares one as `ALGORITHM`."""

    settings: type  # a dataclass whose fields have defaults
    update: Callable[[Any, Batch, Any, Context], Mapping[str, Any] | None]  # its first argument is the agent
    sampling: SamplingNeeds = SamplingNeeds()
    network: Callable[..., "nn.Module"] = default_network  # takes two spaces, `hidden`, `activation` and `recurrent`
    optimiser: Callable[[list["Tensor"], Any], Any] = default_optimiser
    prepare: Callable[[Any, Any], None] | None = None
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # settings of `train`, by the env's id
    policy_gradient: bool = False  # its policies can be adapted to tasks, as `rollmq eval --adapt-steps` does


def not_finite(loss: float, norm: float) -> Error:
    return Error(
        f"The loss is {loss} and its gradient's norm {norm}, so these weights were not published. "
        "Lower the learning rate (--set lr=...), or check the scale of rewards and observations."
    )
