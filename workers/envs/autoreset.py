"""How a vector env starts its next episodes, and where it leaves the end of the last ones."""

import contextlib
import copy
import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces.layout import Arrays, Layout

log = logging.getLogger("rollmq")

FINAL_OBS = ("final_obs", "final_observation", "terminal_observation")  # Gymnasium 1, Gymnasium 0.29 and Gym
_NAME_IT = 'Set its metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows'


class Autoreset:
    """Knows a vector env's mode, and holds the env to it. An env that names none shows it when an episode ends."""

    def __init__(self, env: Any, obs: Layout, replayable: bool) -> None:
        self._base, self._obs, self._name = env.unwrapped, obs, type(env.unwrapped).__name__
        # The attribute comes first: `metadata` is often one dict that all instances of a class share.
        named = getattr(self._base, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode, self._named = AutoresetMode(named or AutoresetMode.NEXT_STEP), bool(named)
        self._wraps_envs, self._replayable = isinstance(self._base, SyncVectorEnv | AsyncVectorEnv), replayable
        self._ended = np.zeros(0, np.intp)  # the sub-envs whose last call ended an episode
        self._has_ended = self._probed = False
        is_async = isinstance(self._base, AsyncVectorEnv)
        # Such a sub-env resets in the step after its episode's end, even if it was reset in between.
        self.outlives_reset = is_async and not self._base.shared_memory and self.mode is AutoresetMode.NEXT_STEP
        if isinstance(self._base, SyncVectorEnv) and self.mode is AutoresetMode.SAME_STEP:
            for sub_env in self._base.envs:
                sub_env.step = partial(_step_and_keep_the_end, sub_env.step)  # type: ignore[method-assign]

    def before_reset(self, ids: np.ndarray) -> None:
        if not len(self._ended):
            return
        for sub_env in np.intersect1d(ids, self._ended) if self.outlives_reset else ():
            # Its own reset is taken now. Only its pipe can step one sub-env without the others.
            self._base.parent_pipes[sub_env].send(("step", None))
            if not self._base.parent_pipes[sub_env].recv()[1]:
                raise SpaceError(
                    f"sub-env {sub_env} raised {self._base.error_queue.get()[2]!r} in the reset without options that "
                    'AsyncVectorEnv(shared_memory=False) makes by itself. Give it autoreset_mode="Disabled"'
                )
        self._ended = np.setdiff1d(self._ended, ids)

    def after_step(self, obs: Any, reward: Any, ended: np.ndarray, info: dict[str, Any]) -> Arrays | None:
        """The final observations of the sub-envs that `ended`, if `obs` already holds their next first ones."""
        before, self._ended = self._ended, ended
        guessed = not self._named and self.mode is AutoresetMode.NEXT_STEP
        if guessed and len(before) and (np.asarray(reward)[before].any() or np.isin(before, ended).any()):
            raise SpaceError(f"{self._name} took a real step where a next-step autoreset was due. {_NAME_IT}")
        if not len(ended) or (self._wraps_envs and self.mode is not AutoresetMode.SAME_STEP):
            return None
        first_end, self._has_ended = not self._has_ended, True
        if (key := next((key for key in FINAL_OBS if key in info), None)) is None:
            if self.mode is AutoresetMode.SAME_STEP:
                raise SpaceError(f"{self._name} resets in the same step, so it must give info['final_obs']")
            if guessed:
                _warn_of_guess(self._name)
            return None
        final = self._final_obs(info[key], ended)
        same = [np.array_equal(a, np.asarray(b)[ended]) for a, b in zip(final, self._obs.pick(obs), strict=True)]
        if guessed and first_end and not all(same):
            self.mode = AutoresetMode.SAME_STEP
        elif guessed or (self.mode is not AutoresetMode.SAME_STEP and not all(same)):
            raise SpaceError(f"{self._name} gives info[{key!r}], but does not say that it has then reset. {_NAME_IT}")
        if self.mode is not AutoresetMode.SAME_STEP:
            return None
        if any(same) and isinstance(self._base, AsyncVectorEnv) and not self._probed:
            self._probed = True
            self._refuse_reused_arrays()
        return final

    def _final_obs(self, given: Any, ended: np.ndarray) -> Arrays:
        """It is batched like any observation, or it has an entry for each sub-env."""
        if isinstance(given, dict) or (isinstance(given, tuple) and self._obs.space.children):
            return [np.asarray(part)[ended] for part in self._leaves(given, self._base.num_envs)]
        return [np.array(parts) for parts in zip(*(self._leaves(given[sub_env]) for sub_env in ended), strict=True)]

    def _leaves(self, obs: Any, *batch_shape: int) -> list[Any]:
        return self._obs.flatten(obs, *batch_shape) if self._obs.varies else self._obs.pick(obs)

    def _refuse_reused_arrays(self) -> None:
        """The sub-envs are out of reach in their processes, so a spare one shows whether the likeness is chance."""
        with contextlib.closing(self._base.env_fns[0]()) as env:
            obs = env.reset(seed=0)[0]
            env.action_space.seed(0)
            with contextlib.suppress(Exception):  # it may forbid some actions
                for _ in range(100 if self._replayable else 0):
                    obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
                    if terminated or truncated:
                        break
            kept = copy.deepcopy(obs)
            env.reset(seed=1)
            if not all(map(np.array_equal, self._leaves(obs), self._leaves(kept))):
                raise SpaceError(
                    "the sub-envs' `reset` overwrites the array that `step` returned, so a same-step AsyncVectorEnv "
                    'loses the final observation. Return a copy, or give it autoreset_mode="Disabled"'
                )


def _step_and_keep_the_end(step: Callable[[Any], tuple], action: Any) -> tuple:
    """The reset that follows may write into the same arrays."""
    result = step(action)
    return (copy.deepcopy(result[0]), *result[1:]) if result[2] or result[3] else result


@cache
def _warn_of_guess(name: str) -> None:
    log.warning("%s names no autoreset mode, so it is taken to reset in the step after an end. %s", name, _NAME_IT)
