"""Finds the wrappers that a worker's own command line names, and puts them around an env."""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from rollmq.schemas.errors import UsageError, suggest
from rollmq.schemas.wire.wrapper_calls import WrapperCall
from rollmq.workers.user_code.importing import call_problem, find_callable
from rollmq.workers.user_code.lasting_state import normalisers

_ADVICE = {
    "FrameStack": "Use --frame-stack N.",
    "VecFrameStack": "Use --frame-stack N.",
    "VecNormalize": "rollmq normalises by itself: see --set normalise_obs and --set normalise_reward.",
}


@dataclass(frozen=True)
class Wrapper:
    call: WrapperCall
    code: Callable[..., Any]

    @property
    def is_for_vector_envs(self) -> bool:
        return _derives_from(self.code, VectorWrapper)

    def __call__(self, env: Any) -> Any:
        wrapped = self._code_for(env)(env, **self.call.arguments())
        if not any(hasattr(wrapped, name) for name in ("step", "step_envs")):
            raise UsageError(f"--wrapper {self.call.name} must return the wrapped env, and returned {wrapped!r:.80}")
        return wrapped

    def _code_for(self, env: Any) -> Callable[..., Any]:
        name, is_vector = self.call.name, isinstance(env, VectorEnv)
        if is_vector and not self.call.source and name in gymnasium.wrappers.vector.__all__:
            return _checked(getattr(gymnasium.wrappers.vector, name), self.call)
        if self.is_for_vector_envs and not is_vector:
            raise UsageError(f"--wrapper {name} is for vector envs, and {type(env).__name__} is not one")
        if _derives_from(self.code, gymnasium.Wrapper) and not isinstance(env, gymnasium.Env):
            advice = (
                "Leave out --envs-per-instance, or wrap each sub-env in the env's factory"
                if is_vector
                else "Name a class or function that takes this kind of env, as FILE.py:NAME"
            )
            raise UsageError(
                f"--wrapper {name} is for a single gymnasium.Env, and {type(env).__name__} is not one. {advice}"
            )
        return self.code


def find_wrapper(call: WrapperCall) -> Wrapper:
    """Imports it, and checks its arguments."""
    if call.in_file and not (path := Path(call.source).expanduser()).is_file():
        raise UsageError(
            f"There is no file {path.absolute()} for --wrapper {call.name}. Correct the path. If a run names it and "
            "it has moved, give that run's --wrapper flags again."
        )
    code = find_callable(f"{call.source}:{call.name}") if call.source else _find_in_gymnasium(call.name)
    if names := normalisers(getattr(code, "__mro__", ())):
        setting = "normalise_obs" if names[0] == "NormalizeObservation" else "normalise_reward"
        raise UsageError(
            f"--wrapper {call.name} keeps statistics in each env, which neither a checkpoint nor the saved policy "
            f"would have. Leave it out: rollmq normalises by itself, under --set {setting}=true."
        )
    return Wrapper(call, _checked(code, call))


def _find_in_gymnasium(name: str) -> Callable[..., Any]:
    for module in (gymnasium.wrappers, gymnasium.wrappers.vector):
        if name in module.__all__ and name != "vector":
            try:
                return getattr(module, name)
            except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
                raise UsageError(f"--wrapper {name} needs a package that is not installed: {error}") from None
    advice = _ADVICE.get(name) or suggest(name, set(gymnasium.wrappers.__all__) - {"vector"})
    raise UsageError(f"Gymnasium has no wrapper {name!r}. {advice} One of your own is FILE.py:NAME or module:NAME.")


def _checked(code: Callable[..., Any], call: WrapperCall) -> Callable[..., Any]:
    with contextlib.suppress(ValueError):  # compiled code may have no signature
        if problem := call_problem(inspect.signature(code), 1, call.arguments()):
            raise UsageError(f"--wrapper {call.name} {problem}")
    return code


def _derives_from(code: Any, base: type) -> bool:
    return isinstance(code, type) and issubclass(code, base)
