"""Carries out the learner's calls on one env, where that env lives. Results leave as bytes, so the env may reuse its
arrays."""

import struct
import traceback
import zlib
from typing import Any

import gymnasium
import numpy as np

from rollmq.schemas.errors import Error, SpaceError
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.step_messages import reached_attribute
from rollmq.workers.envs.adapter import Adapter, end_code, layers, reward_as_float, unpack_reset, unpack_step
from rollmq.workers.user_code.lasting_state import numeric_attributes

_REWARD_AND_END = struct.Struct("<dB")


class EnvCalls:
    """Each method takes (kind, argument, generator), and returns the fields of an `Answer` from `outcomes` on."""

    def __init__(self, env: gymnasium.Env, adapter: Adapter) -> None:
        self._env, self._adapter, self._checksum = env, adapter, 0
        (spaces,) = adapter.env_spec.spaces.policies.values()
        space = spaces.observation
        self._bare_form = (space.shape, np.dtype(space.dtype)) if space.kind == "box" else None
        self._numbers_as_built = numeric_attributes(layers(env))
        self._lost_keys: set[str] = set()
        self._remark = ""

    def reset(self, call: tuple[str, bytes, bytes]) -> tuple:
        return self._answer([self._reset(*call[1:])])

    def step(self, call: tuple[str, bytes, bytes]) -> tuple:
        obs, reward, terminated, truncated, info = unpack_step(self._adapter.step(plain_values.decode(call[1])))
        end = end_code(terminated, truncated)
        outcomes = [self._outcome(obs, reward_as_float(reward), end, info, b"")]
        if end and call[0] == "autostep":
            outcomes.append(self._reset(plain_values.DEFAULT_RESET, b""))
        return self._answer(outcomes)

    def _answer(self, outcomes: list[list]) -> tuple:
        remark, self._remark = self._remark, ""
        return outcomes, b"", False, "", remark

    def _reset(self, argument: bytes, generator: bytes) -> list:
        seed, options = plain_values.decode(argument)
        if seed is None and isinstance(own := self._env.unwrapped.np_random, np.random.Generator):
            if generator:
                own.bit_generator.state = plain_values.decode(generator)
            generator = plain_values.encode(own.bit_generator.state)
        obs, info = unpack_reset(self._adapter.reset([0], [seed], [options]))
        self._checksum = 0
        return [*self._outcome(obs, 0.0, 0, info, generator), self._changed_numbers()]

    def _changed_numbers(self) -> bytes:
        """A replay that skips episodes must come to the same ones, or it has set a counter back."""
        as_built, now = self._numbers_as_built, numeric_attributes(layers(self._env))
        changed = {name: str(value) for name, value in now.items() if value != as_built.get(name)}
        return plain_values.encode(changed) if changed else b""

    def _outcome(self, obs: Any, reward: float, end: int, info: Any, generator: bytes) -> list:
        bare = type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._bare_form
        data = obs.tobytes() if bare else plain_values.encode(obs)
        self._checksum = zlib.crc32(_REWARD_AND_END.pack(reward, end), zlib.crc32(data, self._checksum))
        return [data, bare, reward, end, self._encoded_info(info) if info else b"", self._checksum, generator]

    def _encoded_info(self, info: Any) -> bytes:
        if not isinstance(info, dict):
            raise SpaceError(f"`info` must be a dict, but it is {info!r:.80}")
        try:
            return plain_values.encode(info)
        except SpaceError:
            return plain_values.encode(self._data_in(info, "info"))

    def _data_in(self, info: dict, path: str) -> dict:
        kept = {}
        for key, value in info.items():
            name = f"{path}[{key!r:.60}]"
            value = self._data_in(value, name) if isinstance(value, dict) and len(path) < 200 else value
            try:
                plain_values.encode({key: value})
                kept[key] = value
            except SpaceError:
                if name not in self._lost_keys and not self._remark:
                    self._lost_keys.add(name)
                    self._remark = f"{name} is left out, because a {type(value).__name__} is not plain data"
        return kept

    def access(self, call: tuple[str, bytes, bytes]) -> tuple:
        """An exception here is the caller's to handle, and the env goes on."""
        called = False
        try:
            access, name, args, kwargs = plain_values.decode(call[1])
            reached_attribute(name, args if access in ("call", "method") else ())
            if access in ("get", "call", "method"):
                value = self._env.get_wrapper_attr(name)
                if called := access == "method" or (access == "call" and callable(value)):
                    value = value(*args, **kwargs)
            else:
                called = access.startswith("set")
                value = _OTHER_ACCESSES[access](self._env, name, *args)
            return [], plain_values.encode(value), called, "", ""
        except Error as error:
            return [], b"", called, "UsageError", f"failed: {error}"
        except Exception as error:
            built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            text = "".join(traceback.format_exception(error))[-20_000:]
            return [], b"", called, built_in.__name__, f"raised {type(error).__name__}: {error!s:.500}\n{text}"


def _has(env: gymnasium.Env, name: str) -> bool:
    return any(hasattr(layer, name) for layer in layers(env))


def _set(env: gymnasium.Env, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


def _wrappers(env: gymnasium.Env, _: str) -> list[str]:
    kinds = (type(layer) for layer in layers(env) if isinstance(layer, gymnasium.Wrapper))
    return [f"{base.__module__}.{base.__name__}" for kind in kinds for base in kind.__mro__]


_OTHER_ACCESSES: dict[str, Any] = {"has": _has, "set": _set, "set_outer": setattr, "wrappers": _wrappers}
