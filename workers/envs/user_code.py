"""Imports the code that a user names on the command line: envs, policies, algorithms and task functions."""

import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmq.schemas.errors import EnvError, UsageError, suggest

EXTRAS = {"ale_py": "atari", "box2d": "box2d", "cv2": "atari", "mujoco": "mujoco"}


def find_callable(path: str) -> Callable[..., Any]:
    """From package.module:name or path/to/file.py:name."""
    source, _, name = path.rpartition(":")
    if not source:
        raise UsageError(f"Write {path!r} as path/to/file.py:function or package.module:function.")
    if not callable(found := getattr(module := import_code(source), name, None)):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{source} has no function or class {name!r}. {suggest(name, names)}")
    return found


def find_policy_factory(given: Any) -> Callable[..., Any] | None:
    """From its name, or itself."""
    factory = find_callable(given) if isinstance(given, str) else given
    if factory is None:
        return None
    try:
        if hasattr(factory, "state_dict") and not isinstance(factory, type):
            raise TypeError("it is a module that is already built")
        inspect.signature(factory).bind(None, None)
    except TypeError as error:
        raise UsageError(
            "`policy` is a function or class that builds a module from the observation and action spaces, "
            f"as in factory(observation_space, action_space), but {error}."
        ) from None
    return factory


def import_code(source: str) -> ModuleType:
    path = Path(source).expanduser()
    if source.endswith(".py") and not path.is_file():
        raise UsageError(f"There is no file {path.absolute()}. Correct the path, or put the file there.")
    try:
        return _import_file(path.resolve()) if source.endswith(".py") else importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"Cannot import {source}: {error}{install_hint(error) or '. Install it, or correct the name.'}"
        ) from None
    except Exception:
        raise EnvError(f"Importing {source} failed", traceback=traceback.format_exc()) from None


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"  # its own name may be a library's
    if name in sys.modules:
        return sys.modules[name]
    sys.path.insert(0, str(path.parent))  # as `python file.py` does, so that it finds its neighbours
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def install_hint(error: Exception) -> str:
    extra = next((extra for module, extra in EXTRAS.items() if module in str(error).lower()), None)
    return f'. It comes with rollmq\'s extra "{extra}": pip install ".[{extra}]" in a clone.' if extra else ""
