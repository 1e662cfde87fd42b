"""Reproducible reinforcement-learning sampling from many simulators.

The names in `__all__` and the `rollmq` command are the public surface. All submodules are private.
"""

import gc
import importlib
from typing import TYPE_CHECKING, Any

from rollmq.schemas.errors import EnvError, Error, Timeout, UsageError
from rollmq.schemas.steps import Steps

if TYPE_CHECKING:
    from rollmq._async_client import AsyncClient
    from rollmq._client import Client
    from rollmq._loading import load, read
    from rollmq._sampler import Sampler
    from rollmq._training import iterate, train
    from rollmq.learner.distribution import Distribution
    from rollmq.learner.policy import Policy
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
    "iterate",
    "load",
    "read",
    "train",
]

# Imported on first use, so that workers never load torch and `rollmq --help` is quick.
_LAZY = {
    "AsyncClient": "_async_client",
    "Batch": "schemas.batch",
    "Client": "_client",
    "Distribution": "learner.distribution",
    "Policy": "learner.policy",
    "Sampler": "_dataset",
    "iterate": "_training",
    "load": "_loading",
    "read": "_loading",
    "train": "_training",
}
_NOT_SLIM = ("cryptography", "fastapi", "onnx", "pydantic", "safetensors", "starlette", "torch", "uvicorn", "yaml")
_EXTRAS = dict.fromkeys(("imageio_ffmpeg", "matplotlib", "prometheus_client", "tensorboard"), "watch")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rollmq' has no attribute {name!r}")
    return getattr(_import(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__


def _import(module: str) -> Any:
    return _need(f"rollmq.{module}")


def _need(module: str) -> Any:
    collecting = gc.isenabled()
    try:
        gc.disable()  # imports make much and free little, so collections would take a fifth of torch's time
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if extra := _EXTRAS.get(error.name or ""):
            raise Error(f'This needs {error.name}. Run `pip install ".[{extra}]"` in a clone of rollmq.') from None
        if error.name not in _NOT_SLIM:
            raise
        raise Error(f"This needs {error.name}, which the slim install leaves out. Install all of rollmq.") from None
    finally:
        if collecting:
            gc.enable()
