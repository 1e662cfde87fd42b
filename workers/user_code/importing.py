"""Imports the code that a user names on the command line: envs, policies, algorithms and task functions."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rollmq.schemas.env_arguments import decode_arguments
from rollmq.schemas.errors import EnvError, UsageError, suggest
from rollmq.workers.user_code import file_modules

EXTRAS = {"ale_py": "atari", "box2d": "box2d", "cv2": "atari", "fmpy": "fmu", "mujoco": "mujoco"}

_imported_text: dict[Path, bytes] = {}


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
    """From its name, or itself. It may need further arguments."""
    factory = find_callable(given) if isinstance(given, str) else given
    if factory is None:
        return None
    try:
        if hasattr(factory, "state_dict") and not isinstance(factory, type):
            raise TypeError("it is a module that is already built")
        inspect.signature(factory).bind_partial(None, None)
    except TypeError as error:
        raise UsageError(
            "`policy` is a function or class that builds a module from the observation and action spaces, "
            f"as in factory(observation_space, action_space), but {error}."
        ) from None
    return factory


def with_policy_arguments(factory: Callable[..., Any], encoded: Mapping[str, Any]) -> Callable[..., Any]:
    arguments = decode_arguments(encoded)
    if problem := call_problem(inspect.signature(factory), 2, arguments):
        raise UsageError(f"The factory of --policy {problem} It gets the two spaces, and each --policy-arg KEY=VALUE.")
    return functools.partial(factory, **arguments) if arguments else factory


def call_problem(signature: inspect.Signature, positional: int, keywords: Mapping[str, Any]) -> str:
    """Why a call with so many arguments and these keywords would fail, as the rest of a sentence about the callee."""
    parameters = list(signature.parameters.values())
    if not any(one.kind is one.VAR_KEYWORD for one in parameters):
        known = [one.name for one in parameters[positional:] if one.kind is not one.VAR_POSITIONAL]
        for key in sorted(keywords.keys() - known):
            return f"has no parameter {key!r}. {suggest(key, known) if known else 'It takes no keywords.'}"
    try:
        signature.bind(*[None] * positional, **keywords)
    except TypeError as error:
        return f"cannot be called: {error}."
    return ""


def has_module(name: str) -> bool:
    """A mere folder of that name can be imported too, but has nothing in it to call."""
    if name in sys.modules:
        return True
    return bool((spec := importlib.util.find_spec(name)) and spec.origin)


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
    """Under a name by which the env's own subprocesses can import it too. A file that was edited is loaded again."""
    name, text = _module_name(path), path.read_bytes()
    if name in sys.modules and _imported_text.setdefault(path, text) == text:
        return sys.modules[name]
    sys.path.insert(0, str(path.parent))  # as `python file.py` does, so that it finds its neighbours
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # From the text, because cached bytecode misses an edit that keeps the file's size within one second.
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    _imported_text[path] = text
    return module


def _module_name(path: Path) -> str:
    """The file's own name, unless a library or another file has that."""
    by_path = file_modules.module_name(path)
    if by_path not in sys.modules and "." not in path.stem:
        with contextlib.suppress(ImportError, ValueError):
            found = importlib.util.find_spec(path.stem)
            if not found or (found.origin and Path(found.origin).resolve() == path):
                return path.stem
    return by_path


def install_hint(error: Exception) -> str:
    extra = next((extra for module, extra in EXTRAS.items() if module in str(error).lower()), None)
    return f'. It comes with rollmq\'s extra "{extra}": pip install ".[{extra}]" in a clone.' if extra else ""
