"""The env's side of an instance: it runs wherever the env lives and returns plain data."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium
import msgspec
import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.messages import SHARED, EnvSpaces, RunSpec, Spaces, Task
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces import describe
from rollmq.workers.table import TERMINATED, TRUNCATED

# Made once, as these are tested at every step.
_NUMBERS, _SEQUENCES = (float, int, np.floating), (tuple, list)


class Facts(msgspec.Struct, frozen=True):
    kind: str
    spaces: EnvSpaces
    replayable: bool = True
    seedable: bool = True  # whether a seeded reset makes a fresh env equal to a used one
    agents: tuple[str, ...] = ()


class Adapter(Protocol):
    facts: Facts

    def reset(self, subs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any: ...

    def step(self, action: Any) -> Any: ...


class GymAdapter:
    def __init__(self, env: Any, spec: RunSpec, trim_info: bool) -> None:
        if spec.max_episode_steps and isinstance(env, gymnasium.Env):
            env = gymnasium.wrappers.TimeLimit(env, spec.max_episode_steps)
        elif spec.max_episode_steps:
            raise SpaceError("--max-episode-steps needs an env that derives from gymnasium.Env")
        self._env, self._keys = env, (MASK, *spec.info_keys)
        self._trim = trim_info
        if not trim_info:
            self.step = env.step  # type: ignore[method-assign]
        spaces = EnvSpaces({SHARED: describe_both(env.observation_space, env.action_space)})
        self.facts = Facts("single", spaces, bool(attribute(env, "replayable", True)))

    def reset(self, subs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any:
        return self._trimmed(reset_with(self._env, seeds[0] if seeds else None, tasks[0]))

    def step(self, action: Any) -> Any:
        return self._trimmed(self._env.step(action))

    def _trimmed(self, result: Any) -> Any:
        """Whatever else `info` holds need not be data."""
        if self._trim and isinstance(result, tuple) and isinstance(result[-1], dict):
            return (*result[:-1], wanted(result[-1], self._keys))
        return result


def describe_both(observation: Any, action: Any, whose: str = "") -> Spaces:
    return Spaces(describe(observation, f"{whose}observation_space"), describe(action, f"{whose}action_space"))


def attribute(env: Any, name: str, default: Any = None) -> Any:
    """Looks through wrappers, which do not pass attributes on."""
    for _ in range(100):
        if env is None or hasattr(env, name):
            break
        env = getattr(env, "env", None) or getattr(env, "aec_env", None)
    return getattr(env, name, default)


def give_task(env: Any, task: Task) -> None:
    if set_task := attribute(env, "set_task"):
        set_task(copy.deepcopy(task))


def reset_with(env: Any, seed: int | None, task: Task | None) -> Any:
    if task is None:
        return env.reset(seed=seed)
    give_task(env, task)
    return env.reset(seed=seed, options=copy.deepcopy(task))


def wanted(info: Any, keys: Sequence[str]) -> dict[str, Any]:
    return {key: info[key] for key in keys if key in info} if info else {}


def end_code(terminated: Any, truncated: Any) -> int:
    return TERMINATED * bool(terminated) + TRUNCATED * bool(truncated)


def as_reward(value: Any) -> float:
    if not isinstance(value, _NUMBERS):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise SpaceError(f"the reward must be a single number, but it is {value!r:.80}")
        value = array.item()
    if not -3e38 < (reward := float(value)) < 3e38:
        raise SpaceError(f"the reward is {value}, which is not a finite float32")
    return reward


def reset_parts(result: Any) -> tuple:
    if not isinstance(result, tuple) or len(result) != 2 or not (result[1] is None or isinstance(result[1], dict)):
        raise SpaceError("`reset` must return (observation, info), as in Gymnasium")
    return result


def step_parts(result: Any) -> Sequence:
    if not isinstance(result, _SEQUENCES) or len(result) != 5:
        raise SpaceError("`step` must return (observation, reward, terminated, truncated, info), as in Gymnasium")
    return result
