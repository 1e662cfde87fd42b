"""The adapter for simulators that hold many sub-envs in one object. Each call returns `rollmq.Steps`."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollmq.schemas.batched_steps import Steps
from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.description import DEFAULT_POLICY, EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import TERMINATED, TRUNCATED, EnvSpec
from rollmq.workers.envs.wrapping.observations import kept_space
from rollmq.workers.info_values import named_keys, select_batched_info


class BatchedAdapter:
    def __init__(self, sim: Any, spec: RunSpec) -> None:
        if sim.num_envs != spec.instance_size:
            raise SpaceError(
                f"the env holds {sim.num_envs} sub-envs, so pass --envs-per-instance {sim.num_envs}, "
                "or give its factory a parameter `num_envs`"
            )
        self._sim, self._keys = sim, named_keys(spec)
        self._waiting = np.zeros(sim.num_envs, np.bool_)  # for an action, or for us to reset them
        self._all = np.arange(sim.num_envs)
        self._all_bytes = self._all.tobytes()
        observed = kept_space(sim.single_observation_space, spec)
        spaces = EnvSpaces({DEFAULT_POLICY: describe_both(observed, sim.single_action_space, spec.max_items)})
        seedable = getattr(sim, "seedable", True)
        self.env_spec = EnvSpec("batched", spaces, seedable and getattr(sim, "replayable", True), seedable)

    def reset(self, sub_envs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any:
        self._waiting[list(sub_envs)] = False
        given = None if tasks[0] is None else [copy.deepcopy(task) for task in tasks]
        return self._checked_groups(self._sim.reset_envs(np.array(sub_envs), seeds and list(seeds), given))

    def step(self, action: tuple[np.ndarray, Any]) -> Any:
        self._waiting[action[0]] = False
        return self._checked_groups(self._sim.step_envs(*action))

    def _checked_groups(self, result: Steps | Sequence[Steps]) -> Any:
        resets_itself, groups = bool(getattr(self._sim, "resets_itself", False)), []
        for steps in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(steps, Steps):
                raise SpaceError("`reset_envs` and `step_envs` must return rollmq.Steps, or a list of them")
            if not len(ids := self._ids(steps.ids)):
                continue
            where = slice(None) if ids is self._all else ids
            if np.count_nonzero(self._waiting[where]):
                raise SpaceError(f"sub-env {ids[self._waiting[ids]][0]} is reported again before it was answered")
            reward, terminated, truncated = (_each(steps, name, len(ids)) for name in _FIELDS)
            if not np.abs(reward).max() < 3e38:
                raise SpaceError(f"the reward of sub-env {ids[~(np.abs(reward) < 3e38)][0]} is not a finite float32")
            end = np.uint8(TERMINATED) * terminated + np.uint8(TRUNCATED) * truncated
            self._waiting[where] = end == 0 if resets_itself else True
            info = select_batched_info(steps.info, self._keys, len(ids))
            if steps.info and MASK in steps.info:
                info[MASK] = steps.info[MASK]
            groups.append((ids, steps.obs, reward, end, info))
        return groups, resets_itself

    def _ids(self, given: Any) -> np.ndarray:
        array, count = np.asarray(given), len(self._waiting)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
            if (ids := array.astype(np.intp)).tobytes() == self._all_bytes:
                return self._all
            if not len(ids) or (ids.min() >= 0 and ids.max() < count and np.bincount(ids).max() == 1):
                return ids
        raise SpaceError(f"`ids` must be distinct numbers below {count}, not {given!r:.80}")


_FIELDS = {"reward": np.float64, "terminated": np.bool_, "truncated": np.bool_}


def _each(steps: Steps, name: str, count: int) -> np.ndarray:
    value: np.ndarray = np.asarray(getattr(steps, name), _FIELDS[name])
    if value.shape not in ((), (count,)):
        raise SpaceError(f"`{name}` has shape {value.shape}, but there are {count} ids")
    return value if value.shape else np.full(count, value)
