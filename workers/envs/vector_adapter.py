"""Gymnasium's vector envs, ale-py's and EnvPool, behind the protocol of batched simulators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rollmq.schemas.batched_steps import Steps
from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.gymnasium_spaces import describe, describe_action
from rollmq.schemas.spaces.layout import layout
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import find_attribute, give_task
from rollmq.workers.envs.autoreset import Autoreset
from rollmq.workers.envs.wrapping.observations import kept_space
from rollmq.workers.inference.masks import flat_mask
from rollmq.workers.info_values import apply_final_info, named_keys, select_batched_info


class VectorEnvAdapter:
    """Resets sub-envs one by one where the env can, so that no step is spent on a reset."""

    def __init__(self, env: Any, spec: RunSpec) -> None:
        self._env, self._base, self._keys = env, env.unwrapped, named_keys(spec)
        self.num_envs = env.num_envs
        self.single_observation_space, self.single_action_space = env.single_observation_space, env.single_action_space
        self.replayable = find_attribute(env, "replayable", True)
        packages = {kind.__module__.partition(".")[0] for kind in type(self._base).__mro__}
        self._ale, self._envpool = "ale_py" in packages, "envpool" in packages
        self._wraps_envs = isinstance(self._base, SyncVectorEnv | AsyncVectorEnv)
        self.seedable = not self._envpool  # EnvPool takes its seed once, when it is made
        batch = self._base.config["batch_size"] if self._envpool else getattr(self._base, "batch_size", self.num_envs)
        if batch != self.num_envs:
            raise SpaceError("a `batch_size` below `num_envs` makes the rows depend on timing. Leave it out")
        if self._wraps_envs and any(self._base.call("has_wrapper_attr", "replayable")):
            self.replayable = self.replayable and all(self._base.get_attr("replayable"))
        observed = kept_space(env.single_observation_space, spec)
        self._obs = layout(describe(observed, "observation_space", spec.max_items), "obs")
        if self._obs.varies and isinstance(self._base, AsyncVectorEnv) and self._base.shared_memory:
            raise SpaceError("AsyncVectorEnv never updates a text in its shared memory. Give it shared_memory=False")
        self._autoreset = Autoreset(env, self._obs, self.replayable)
        self._never_resets = self._autoreset.mode is AutoresetMode.DISABLED
        self._partial_resets = self._wraps_envs or self._ale or self._envpool or self._never_resets
        self._action = layout(describe_action(env.single_action_space), "action")
        self._all, self._mask_width = np.arange(self.num_envs), self._action.mask_width
        # A sub-env that is about to reset itself is given some valid action, which it ignores.
        self._any_actions = [np.clip(leaf.empty(self.num_envs), leaf.low, leaf.high) for leaf in self._action.leaves]
        self.resets_itself = False

    def reset_envs(self, ids: np.ndarray, seeds: list[int] | None, tasks: list[Task] | None) -> list[Steps]:
        if tasks and (self._ale or self._envpool or not self._partial_resets):
            raise SpaceError(f"{type(self._base).__name__} cannot take a task for each sub-env. Use plain envs")
        if len(ids) < self.num_envs and not self._partial_resets:
            raise SpaceError(f"{type(self._base).__name__} cannot reset one sub-env, so set its own time limit")
        # Vector wrappers often refuse a partial reset, and EnvPool's costs as much as a step of all its sub-envs.
        reset_by_us = (
            self._partial_resets
            and self._env is self._base
            and not self._envpool
            and self._autoreset.mode is AutoresetMode.NEXT_STEP
            and not self._autoreset.outlives_reset
        )
        self.resets_itself = not (tasks or reset_by_us or self._never_resets)
        if not tasks:
            return [self._reset(ids, seeds, {})]
        if len(ids) == self.num_envs and any(task != tasks[0] for task in tasks):
            self._give_tasks(ids, tasks[0])
            self._reset(ids, seeds, tasks[0])  # a vector env needs a whole reset before a partial one
        result = []
        for task in (task for index, task in enumerate(tasks) if task not in tasks[:index]):
            same = [index for index, other in enumerate(tasks) if other == task]
            self._give_tasks(ids[same], task)
            result.append(self._reset(ids[same], seeds and [seeds[index] for index in same], task))
        return result

    def _give_tasks(self, ids: np.ndarray, task: Task) -> None:
        if isinstance(self._base, SyncVectorEnv):
            for sub_env in ids:
                give_task(self._base.envs[sub_env], task)
        elif self._wraps_envs and any(self._base.call("has_wrapper_attr", "set_task")):
            raise SpaceError("AsyncVectorEnv cannot call `set_task` on one sub-env. Use --env-concurrency processes")

    def _reset(self, ids: np.ndarray, seeds: Sequence[int] | None, task: Task) -> Steps:
        options = dict(task)
        if len(ids) < self.num_envs:
            options["reset_mask"] = np.bincount(ids, minlength=self.num_envs) > 0
        seed: Any = None
        if seeds and self._wraps_envs:
            seed = list(map(dict(zip(ids.tolist(), seeds, strict=True)).get, range(self.num_envs)))
        elif seeds and not self._envpool:
            seed = np.array(seeds) if self._ale else seeds[0]
        self._autoreset.before_reset(ids)
        obs, info = self._env.reset(seed=seed, options=options or None)
        if self._envpool:  # it answers for the envs that were asked, not for all
            return Steps(info["env_id"], obs, info=self._info(info, slice(None), len(ids)))
        return Steps(ids, self._pick(self._padded(obs), ids), info=self._info(info, ids))

    def step_envs(self, ids: np.ndarray, actions: Any) -> list[Steps]:
        full = [array.copy() for array in self._any_actions]
        for array, given in zip(full, self._action.pick(actions), strict=True):
            array[ids] = given
        obs, reward, terminated, truncated, info = self._env.step(self._action.nest(full))
        obs = self._padded(obs)
        steps = Steps(self._all, obs, reward, terminated, truncated, self._info(info, slice(None)))
        ended = np.flatnonzero(np.logical_or(terminated, truncated))
        if (final_obs := self._autoreset.after_step(obs, reward, ended, info)) is None:
            return [steps]
        last, last_info = [np.array(part) for part in self._obs.pick(obs)], self._info(info, self._all)
        for array, part in zip(last, final_obs, strict=True):
            array[ended] = part
        apply_final_info(last_info, select_batched_info(info.get("final_info", info), self._keys, self.num_envs), ended)
        final = Steps(self._all, self._obs.nest(last), reward, terminated, truncated, last_info)
        return [final, Steps(ended, self._pick(obs, ended), info=self._info(info, ended))][: 1 + self.resets_itself]

    def _padded(self, obs: Any) -> Any:
        """Gymnasium batches texts and sequences as tuples, whose rows could not be picked as an array's are."""
        return self._obs.nest(self._obs.flatten(obs, self.num_envs)) if self._obs.varies else obs

    def _pick(self, obs: Any, ids: np.ndarray) -> Any:
        return self._obs.nest([np.asarray(part)[ids] for part in self._obs.pick(obs)])

    def _info(self, info: dict[str, Any], ids: np.ndarray | slice, count: int | None = None) -> dict[str, Any]:
        """Gymnasium marks with `_key` the sub-envs that gave a key."""
        if not isinstance(info, dict):
            raise SpaceError(f"a vector env's `info` must be a dict, not a {type(info).__name__}. Drop DictInfoToList")
        result = select_batched_info(info, self._keys, self.num_envs if count is None else count)
        if self._mask_width and MASK in info:
            given = info.get(f"_{MASK}", np.ones(len(info[MASK]), np.bool_))
            # Gymnasium keeps lists, tuples and NumPy's booleans as objects.
            found = info[MASK] if isinstance(info[MASK], dict) else list(np.asarray(info[MASK])[given])
            masks = result[MASK] = np.ones((len(given), self._mask_width), np.bool_)
            masks[given] = np.reshape([flat_mask(one, self._mask_width) for one in found], (-1, self._mask_width))
        return {key: values[ids] for key, values in result.items()}
