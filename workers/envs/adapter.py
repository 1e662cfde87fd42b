"""What the adapters of all env APIs have in common. An adapter runs where its env lives, and returns plain data."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol

import msgspec
import numpy as np
from gymnasium.vector import SyncVectorEnv

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.episode_values import SUCCESS
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.step_messages import TERMINATED, TRUNCATED
from rollmq.workers.info_values import as_success, find


class EnvSpec(msgspec.Struct, frozen=True):
    """What building an env tells about it."""

    kind: Literal["single", "agents", "batched"]
    spaces: EnvSpaces
    replayable: bool = True
    seedable: bool = True  # whether a seeded reset makes a fresh env equal to a used one
    agents: tuple[str, ...] = ()
    # The names of any wrappers, and attributes, whose state outlives a seeded reset.
    normalisers: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()
    fingerprint: Fingerprint = msgspec.field(default_factory=Fingerprint)


class Adapter(Protocol):
    env_spec: EnvSpec

    def reset(self, sub_envs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any: ...

    def step(self, action: Any) -> Any: ...


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers, from the outside in, and the env itself."""
    for _ in range(100):
        if env is None:
            return
        yield env
        env = getattr(env, "env", None) or getattr(env, "aec_env", None)


def env_classes(env: Any) -> list[type]:
    """Those of its layers, and of the first sub-env's in Gymnasium's `SyncVectorEnv`."""
    *wrappers, inner = layers(env)
    sub_env = inner.envs[0] if isinstance(inner, SyncVectorEnv) else None
    return [type(layer) for layer in (*wrappers, inner, *layers(sub_env))]


def find_attribute(env: Any, name: str, default: Any = None) -> Any:
    """Looks through wrappers, which do not pass attributes on."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), default)


def give_task(env: Any, task: Task) -> None:
    if set_task := find_attribute(env, "set_task"):
        set_task(copy.deepcopy(task))


def reset_with(env: Any, seed: int | None, task: Task | None) -> Any:
    if task is None:
        return env.reset(seed=seed)
    give_task(env, task)
    return env.reset(seed=seed, options=copy.deepcopy(task))


def select_info(info: Any, keys: Sequence[str]) -> dict[str, Any]:
    """A flat dict with these keys and the success. Whatever else `info` holds need not be data."""
    if not info:
        return {}
    selected = {key: value for key in keys if (value := find(info, key)) is not None}
    if SUCCESS in info:
        selected.setdefault(SUCCESS, as_success(info[SUCCESS]))
    return selected


def end_code(terminated: Any, truncated: Any) -> int:
    return TERMINATED * bool(terminated) + TRUNCATED * bool(truncated)


# Made once, as these are tested at every step.
NUMBERS, _SEQUENCES = (float, int, np.floating), (tuple, list)


def reward_as_float(value: Any) -> float:
    """Which need not be finite."""
    if isinstance(value, NUMBERS):
        return float(value)
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise SpaceError(f"the reward must be a single number, but it is {value!r:.80}")
    return float(array.item())


def as_reward(value: Any) -> float:
    if not isinstance(value, NUMBERS):
        value = reward_as_float(value)
    if not -3e38 < (reward := float(value)) < 3e38:
        raise SpaceError(f"the reward is {value}, which is not a finite float32")
    return reward


def unpack_reset(result: Any) -> tuple:
    if not isinstance(result, tuple) or len(result) != 2 or not (result[1] is None or isinstance(result[1], dict)):
        raise SpaceError("`reset` must return (observation, info), as in Gymnasium")
    return result


def unpack_step(result: Any) -> Sequence:
    if not isinstance(result, _SEQUENCES) or len(result) != 5:
        raise SpaceError("`step` must return (observation, reward, terminated, truncated, info), as in Gymnasium")
    return result
