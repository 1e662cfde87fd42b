"""Reproducible reinforcement-learning sampling from many simulators.

The names in `__all__`, `SB3VecEnv` and the `rollmq` command are the public surface. So are the names in
`rollmq.learner.algorithms.__all__`, for writing algorithms. All else is private.
"""

import os
from typing import TYPE_CHECKING, Any

if os.path.isfile(os.path.join(__path__[0], "schemas")):  # git on Windows has made plain files of the links here
    __path__.append(os.path.dirname(__path__[0]))

from rollmq._imports import import_late
from rollmq.schemas.batched_steps import Steps
from rollmq.schemas.errors import EnvError, Error, Timeout, UsageError

if TYPE_CHECKING:
    from rollmq._api.evaluation import evaluate
    from rollmq._api.loading import episodes, load, read
    from rollmq._api.restored_run import load_module
    from rollmq._api.sampler import Sampler
    from rollmq._api.training import iterate, train
    from rollmq._client.async_client import AsyncClient
    from rollmq._client.client import Client
    from rollmq._vector.gymnasium_env import VectorEnv
    from rollmq._vector.sb3_env import SB3VecEnv as SB3VecEnv
    from rollmq.learner.export.imported.weight_arrays import Weights
    from rollmq.learner.policies.distribution import Distribution
    from rollmq.learner.policies.networks import Policy
    from rollmq.schemas.batch import Batch

__all__ = [
    "AsyncClient",
    "Batch",
    "Client",
    "Distribution",
    "EnvError",
    "Error",
    "Policy",
    "Sampler",
    "Steps",
    "Timeout",
    "UsageError",
    "VectorEnv",
    "Weights",
    "episodes",
    "evaluate",
    "iterate",
    "load",
    "load_module",
    "read",
    "train",
]

# Imported on first use, so that workers never load torch and `rollmq --help` is quick.
_LAZY = {
    "AsyncClient": "_client.async_client",
    "Batch": "schemas.batch",
    "Client": "_client.client",
    "Distribution": "learner.policies.distribution",
    "Policy": "learner.policies.networks",
    "Sampler": "_api.sampler",
    "SB3VecEnv": "_vector.sb3_env",  # not in `__all__`, so that `import *` works without Stable-Baselines3
    "VectorEnv": "_vector.gymnasium_env",
    "Weights": "learner.export.imported.weight_arrays",
    "episodes": "_api.loading",
    "evaluate": "_api.evaluation",
    "iterate": "_api.training",
    "load": "_api.loading",
    "load_module": "_api.restored_run",
    "read": "_api.loading",
    "train": "_api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rollmq' has no attribute {name!r}")
    return getattr(import_late(f"rollmq.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
