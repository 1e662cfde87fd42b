"""The adapter for single-agent envs with Gymnasium's API."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import MASK
from rollmq.schemas.spaces.description import DEFAULT_POLICY, EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import EnvSpec, find_attribute, reset_with, select_info
from rollmq.workers.envs.wrapping.observations import kept_space
from rollmq.workers.info_values import named_keys


class GymnasiumAdapter:
    def __init__(self, env: Any, spec: RunSpec, trim_info: bool) -> None:
        if spec.max_episode_steps and isinstance(env, gymnasium.Env):
            env = gymnasium.wrappers.TimeLimit(env, spec.max_episode_steps)
        elif spec.max_episode_steps:
            raise SpaceError("--max-episode-steps needs an env that derives from gymnasium.Env")
        self._env, self._keys = env, (MASK, *named_keys(spec))
        self._trim, self._stepped = trim_info, spec.stepped
        if not trim_info:
            self.step = env.step  # type: ignore[method-assign]
        observed = kept_space(env.observation_space, spec)
        spaces = EnvSpaces({DEFAULT_POLICY: describe_both(observed, env.action_space, spec.max_items)})
        self.env_spec = EnvSpec("single", spaces, bool(find_attribute(env, "replayable", True)))

    def reset(self, sub_envs: Sequence[int], seeds: Sequence[int] | None, tasks: Sequence[Task | None]) -> Any:
        seed = seeds[0] if seeds else None
        if self._stepped and tasks[0] is not None:  # a caller's options are no task
            return self._env.reset(seed=seed, options=tasks[0])
        return self._trimmed(reset_with(self._env, seed, tasks[0]))

    def step(self, action: Any) -> Any:
        return self._trimmed(self._env.step(action))

    def _trimmed(self, result: Any) -> Any:
        """Whatever else `info` holds need not be data."""
        if self._trim and isinstance(result, tuple) and isinstance(result[-1], dict):
            return (*result[:-1], select_info(result[-1], self._keys))
        return result
