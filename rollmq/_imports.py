"""Late imports, so that workers never load torch and `rollmq --help` is quick."""

import gc
import importlib.util
from typing import Any

from rollmq.schemas.errors import Error

_NOT_SLIM = ("cryptography", "fastapi", "onnx", "pydantic", "safetensors", "starlette", "torch", "uvicorn", "yaml")
_EXTRAS = dict.fromkeys(("imageio_ffmpeg", "matplotlib", "prometheus_client", "tensorboard"), "watch")
_EXTRAS |= dict.fromkeys(("alembic", "mlflow", "sqlalchemy"), "mlflow") | {"optuna": "sweep", "wandb": "wandb"}
_EXTRAS |= {"stable_baselines3": "sb3"}
_EXTRAS |= dict.fromkeys(("h5py", "minari", "PIL"), "minari")


def _lacks_extra(module: str) -> Error:
    return Error(f'This needs {module}. Run `pip install ".[{_EXTRAS[module]}]"` in a clone of rollmq.')


def check_installed(*modules: str) -> None:
    """For an extra that only another process imports. A mere folder of that name, as W&B makes, does not count."""
    for module in modules:
        if not (spec := importlib.util.find_spec(module)) or not spec.origin:
            raise _lacks_extra(module)


def import_late(module: str) -> Any:
    """Imports a module, and says what to install if a package that it needs is missing."""
    collecting = gc.isenabled()
    try:
        gc.disable()  # imports make much and free little, so collections would take a fifth of torch's time
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name in _EXTRAS:
            raise _lacks_extra(error.name) from None
        if error.name not in _NOT_SLIM:
            raise
        raise Error(f"This needs {error.name}, which the slim install leaves out. Install all of rollmq.") from None
    finally:
        if collecting:
            gc.enable()
