"""Late imports, so that workers never load torch and `rollmq --help` is quick."""

import gc
import importlib
from typing import Any

from rollmq.schemas.errors import Error

_NOT_SLIM = ("cryptography", "fastapi", "onnx", "pydantic", "safetensors", "starlette", "torch", "uvicorn", "yaml")
_EXTRAS = dict.fromkeys(("imageio_ffmpeg", "matplotlib", "prometheus_client", "tensorboard"), "watch")
_EXTRAS |= {"mlflow": "mlflow", "optuna": "sweep", "wandb": "wandb"}


def import_late(module: str) -> Any:
    """Imports a module, and says what to install if a package that it needs is missing."""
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
