"""`--drop-obs` and `--frame-stack`, for every kind of env. They change what its adapter returns."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from msgspec.structs import replace

from rollmq.schemas.errors import SpaceError, suggest
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.description import EnvSpaces, Space
from rollmq.schemas.spaces.layout import Arrays, layout
from rollmq.schemas.spaces.leaves import MAX_VALUE_BYTES
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import Adapter, unpack_reset, unpack_step

log = logging.getLogger("rollmq")


def kept_space(space: Any, spec: RunSpec) -> Any:
    """An observation space without the dropped keys, which may so be of kinds that rollmq cannot carry."""
    if not spec.drop_obs:
        return space
    if not isinstance(space, gym.Dict):
        raise SpaceError(f"--drop-obs needs a Dict observation, and this env's is a {type(space).__name__}")
    keys = [str(key) for key in space.spaces]
    for key in sorted(set(spec.drop_obs) - set(keys)):
        raise SpaceError(f"--drop-obs {key}: the observation has no such key. {suggest(key, keys)}")
    if not (kept := [(key, part) for key, part in space.spaces.items() if str(key) not in spec.drop_obs]):
        raise SpaceError(f"--drop-obs leaves nothing to observe. Keep one of {', '.join(keys)}")
    return gym.Dict(kept)


def with_changed_observations(adapter: Adapter, spec: RunSpec, slot: int) -> Adapter:
    if spec.frame_stack == 1 and not spec.drop_obs:
        return adapter
    if MASK in spec.drop_obs and not slot:
        log.warning("With --drop-obs %s, the observation's mask no longer forbids any action", MASK)
    if spec.frame_stack > 1:
        _check_stacking(adapter.env_spec.spaces, warn=not slot)
    return _ADAPTERS[adapter.env_spec.kind](adapter, spec)


def _check_stacking(spaces: EnvSpaces, warn: bool) -> None:
    for pair in spaces.policies.values():
        parts = layout(pair.observation, "obs").parts
        if not (names := " and ".join(part.name for part in parts if part.varies)):
            continue
        if all(part.varies or part.path == (MASK,) for part in parts):
            raise SpaceError(
                "--frame-stack stacks neither texts nor sequences, and the observation has nothing else. "
                "Leave it out. For a memory, use --set recurrent=gru"
            )
        if warn:
            log.warning(
                "--frame-stack stacks neither texts nor sequences, so the policy gets only the newest %s", names
            )


class _Frames:
    """The arithmetic of one observation space. A stack has a new first axis, with the oldest frame first."""

    def __init__(self, space: Space, count: int) -> None:
        self.layout, self._count = layout(space, "obs"), count
        sizes = (leaf.size * leaf.dtype.itemsize * (1 if leaf.varies else count) for leaf in self.layout.leaves)
        if (size := sum(sizes)) > MAX_VALUE_BYTES:
            raise SpaceError(
                f"{count} frames take {size:,} bytes; the limit is {MAX_VALUE_BYTES:,}. Lower --frame-stack"
            )
        self.space = _stacked_space(space, count, ()) if count > 1 else space
        self._stacked = [count > 1 and leaf.path != (MASK,) and not leaf.varies for leaf in self.layout.leaves]

    def pushed(self, stacks: Arrays | None, obs: Any) -> Arrays:
        """New arrays. Without `stacks` an episode starts, and its first frame fills them."""
        frames = self.layout.flatten(obs)
        result = []
        for index, (frame, stacked) in enumerate(zip(frames, self._stacked, strict=True)):
            if not stacked:
                result.append(frame)
            elif stacks is None:
                result.append(np.repeat(frame[None], self._count, 0))
            else:
                result.append(np.concatenate((stacks[index][1:], frame[None])))
        return result

    def pushed_rows(self, stacks: Arrays, rows: np.ndarray, starting: np.ndarray, obs: Any) -> Arrays:
        """The same for these rows of `stacks`, which it updates. `starting` has a flag for each of the rows."""
        result = []
        for stack, frames, stacked in zip(stacks, self.layout.flatten(obs, len(rows)), self._stacked, strict=True):
            if stacked:
                newest = frames[:, None]
                frames = np.concatenate((stack[rows, 1:], newest), 1)
                frames[starting] = newest[starting]
                stack[rows] = frames
            result.append(frames)
        return result


def _stacked_space(space: Space, count: int, path: tuple) -> Space:
    if path == (MASK,):  # it says what may be done now
        return space
    if space.kind in ("text", "sequence"):
        return space
    if space.children:
        children = zip(space.keys, space.children, strict=True)
        return replace(space, children=tuple(_stacked_space(child, count, (*path, key)) for key, child in children))
    one_value = np.dtype(space.dtype).itemsize
    low, high = (bound if len(bound) == one_value else bound * count for bound in (space.low, space.high))
    kind = "multi_discrete" if space.kind == "discrete" else space.kind
    return replace(space, kind=kind, shape=(count, *space.shape), low=low, high=high)


class _ChangedAdapter:
    def __init__(self, inner: Adapter, spec: RunSpec) -> None:
        self._inner, spaces = inner, inner.env_spec.spaces
        pairs = [(name, spaces.policies[name]) for name in spec.policies.names]
        self._frames = [_Frames(pair.observation, spec.frame_stack) for _, pair in pairs]  # for each policy
        policies = {
            name: replace(pair, observation=frames.space)
            for (name, pair), frames in zip(pairs, self._frames, strict=True)
        }
        self.env_spec = replace(inner.env_spec, spaces=replace(spaces, policies=policies))


class _SingleAgent(_ChangedAdapter):
    def __init__(self, inner: Adapter, spec: RunSpec) -> None:
        super().__init__(inner, spec)
        self._stacks: Arrays | None = None
        # The caller of a vector env takes texts and sequences as an env gives them, without padding.
        space = self._frames[0].space
        self._unpadded = layout(space, "obs") if spec.stepped and space.varies else None

    def reset(self, sub_envs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any:
        self._stacks = None
        return self._changed(*unpack_reset(self._inner.reset(sub_envs, seeds, tasks)))

    def step(self, action: Any) -> Any:
        return self._changed(*unpack_step(self._inner.step(action)))

    def _changed(self, obs: Any, *rest: Any) -> tuple:
        self._stacks = self._frames[0].pushed(self._stacks, obs)
        if self._unpadded:
            return self._unpadded.each_value([array[None] for array in self._stacks])[0], *rest
        return self._frames[0].layout.nest(self._stacks), *rest


class _MultiAgent(_ChangedAdapter):
    """Each agent has a stack of what it has seen itself."""

    def reset(self, sub_envs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any:
        self._stacks: dict[str, Arrays] = {}
        return self._changed(*self._inner.reset(sub_envs, seeds, tasks))

    def step(self, action: Any) -> Any:
        return self._changed(*self._inner.step(action))

    def _changed(self, agent_steps: list[tuple], *rest: Any) -> tuple:
        result = []
        for agent, policy, obs, reward, end, info in agent_steps:
            try:
                stacks = self._frames[policy].pushed(self._stacks.pop(agent, None), obs)
            except SpaceError as error:
                raise SpaceError(f"agent {agent!r}: {error}") from None
            if not end:
                self._stacks[agent] = stacks
            result.append((agent, policy, self._frames[policy].layout.nest(stacks), reward, end, info))
        return result, *rest


class _Batched(_ChangedAdapter):
    def __init__(self, inner: Adapter, spec: RunSpec) -> None:
        super().__init__(inner, spec)
        self._stacks = layout(self._frames[0].space, "obs").empty(spec.instance_size)
        self._starting = np.ones(spec.instance_size, np.bool_)  # whose next observation is an episode's first

    def reset(self, sub_envs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any:
        self._starting[list(sub_envs)] = True
        return self._changed(*self._inner.reset(sub_envs, seeds, tasks))

    def step(self, action: Any) -> Any:
        return self._changed(*self._inner.step(action))

    def _changed(self, groups: list[tuple], *rest: Any) -> tuple:
        frames, result = self._frames[0], []
        for ids, obs, reward, end, info in groups:
            stacks = frames.pushed_rows(self._stacks, ids, self._starting[ids], obs)
            self._starting[ids] = end != 0
            result.append((ids, frames.layout.nest(stacks), reward, end, info))
        return result, *rest


_ADAPTERS: dict[str, Any] = {"single": _SingleAgent, "agents": _MultiAgent, "batched": _Batched}
