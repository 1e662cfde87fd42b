"""From the user's ENV to a function that builds one."""

import copy
import importlib
import importlib.util
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollmq.schemas.errors import EnvError, UsageError, suggest
from rollmq.schemas.messages import RunSpec

FORMS = "ENV is a Gymnasium id, package.module:factory or path/to/file.py:factory."
EXTRAS = {"ale_py": "atari", "box2d": "box2d", "cv2": "atari", "mujoco": "mujoco"}


@dataclass(frozen=True)
class Factory:
    source: EnvSpec | Callable[..., Any]
    overrides: dict[str, Any] = field(default_factory=dict)  # this worker's own --env-arg
    video: str = ""  # the file for a film of slot 0

    @property
    def env_id(self) -> str:
        return self.source.id if isinstance(self.source, EnvSpec) else ""

    def build(self, slot: int, spec: RunSpec) -> Any:
        if self.video and not slot:
            from rollmq.workers.camera import film  # imageio_ffmpeg is optional

            film(env := self._build(slot, spec, {"render_mode": "rgb_array"}), self.video)
            return env
        return self._build(slot, spec, {})

    def _build(self, slot: int, spec: RunSpec, rendering: dict[str, str]) -> Any:
        keywords = copy.deepcopy(spec.env_args | self.overrides)
        if not isinstance(self.source, EnvSpec):
            parameters = inspect.signature(self.source).parameters
            given = {"slot": slot, "num_envs": spec.instance_size} | rendering
            return _explained(self.source, keywords | {name: given[name] for name in given.keys() & parameters})
        keywords |= rendering
        # Given to Gymnasium, so that it can also raise the registered limit. ale-py's vector env takes none.
        if spec.max_episode_steps and (spec.instance_size == 1 or self.source.namespace != "ALE"):
            keywords["max_episode_steps"] = spec.max_episode_steps
        if spec.instance_size == 1:
            return _explained(partial(gymnasium.make, self.source), keywords)
        return _explained(partial(gymnasium.make_vec, self.source, spec.instance_size), keywords)


def _explained(make: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    try:
        return make(**keywords)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise UsageError(f"the env needs a package that is not installed: {error}{_install_hint(error)}") from None
    except TypeError as error:
        if any(f"unexpected keyword argument {name!r}" in str(error) for name in keywords):
            raise UsageError(f"{str(error).partition(' was raised from')[0]}. Correct --env-arg.") from None
        raise


def _install_hint(error: Exception) -> str:
    extra = next((extra for module, extra in EXTRAS.items() if module in str(error).lower()), None)
    return f'. It comes with rollmq\'s extra "{extra}": pip install ".[{extra}]" in a clone.' if extra else ""


def resolve(env: str | EnvSpec | Callable[..., Any], overrides: dict[str, Any]) -> Factory:
    """Imports what ENV names, and builds nothing."""
    if not isinstance(env, str):
        return Factory(env, overrides)
    source, _, name = env.rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Name the function that builds the env, as in {env}:make_env.")
    if source and name.isidentifier() and (hasattr(import_code(source), name) or name not in gymnasium.registry):
        return Factory(find_callable(env), overrides)
    if source:
        import_code(source)  # which registers the id
    try:
        return Factory(gymnasium.spec(name), overrides)
    except gymnasium.error.Error as error:
        hint = f"For Atari, write ale_py:{name}." if name.startswith("ALE/") and not source else FORMS
        raise UsageError(f"Unknown env {env!r}: {error} {hint}") from None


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
        raise UsageError(f"There is no file {path.absolute()}. Check the path before the colon.")
    try:
        return _import_file(path.resolve()) if source.endswith(".py") else importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"Cannot import {source}: {error}{_install_hint(error) or '. Install it, or correct the name.'}"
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
