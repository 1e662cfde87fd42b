"""`rollmq.SB3VecEnv`: Stable-Baselines3's vector env, with its sub-envs on workers."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from rollmq._vector.sub_envs import SubEnvs, info_of, usage_error
from rollmq.schemas.errors import UsageError
from rollmq.schemas.wire.step_messages import TRUNCATED, Answer


class SB3VecEnv(VecEnv):
    """Its steps are those of `DummyVecEnv`, whichever workers run the envs, and whichever of them die.

    `env` is what `Sampler` takes, or a list with a function for each env. The keywords are `Sampler`'s too.
    """

    def __init__(self, env: Any = None, **settings: Any) -> None:
        self._envs = envs = SubEnvs(env, settings)
        self._stepping = False
        self._answers: dict[int, Answer] = {}  # of a step, if another call has come before its `step_wait`
        try:
            _check_observations(envs.observation_space)
            super().__init__(envs.count, envs.observation_space, envs.action_space)
        except BaseException:
            envs.close()
            raise
        self.metadata = envs.metadata

    @property
    def inexact_reasons(self) -> tuple[str, ...]:
        """Why the steps so far may differ from those of an unbroken run. It is empty if they do not."""
        return self._envs.inexact_reasons

    def reset(self) -> Any:
        envs, slots = self._envs, range(self.num_envs)
        envs.begin({slot: envs.reset_call(slot, self._seeds[slot], self._options[slot] or None) for slot in slots})
        self._stepping = False
        answers = envs.finish()
        outcomes = [answers[slot].outcomes[0] for slot in slots]
        self.reset_infos = [info_of(outcome) for outcome in outcomes]
        self._reset_seeds()
        self._reset_options()
        return envs.batch(outcomes)

    def step_async(self, actions: np.ndarray) -> None:
        if len(actions) != self.num_envs:
            raise usage_error(ValueError, f"There are {len(actions)} actions for {self.num_envs} envs. Give one each.")
        self._envs.begin({slot: self._envs.step_call(slot, action, True) for slot, action in enumerate(actions)})
        self._stepping, self._answers = True, {}

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        if not self._stepping:
            raise UsageError("Call `step_async` before `step_wait`.")
        answers, steps, latest, infos = self._answers or self._envs.finish(), [], [], []
        self._stepping = False
        for slot in range(self.num_envs):
            step, last = answers[slot].outcomes[0], answers[slot].outcomes[-1]
            info = info_of(step)
            info["TimeLimit.truncated"] = step.end == TRUNCATED
            if step.end:
                info["terminal_observation"], self.reset_infos[slot] = self._envs.observation(step), info_of(last)
            steps.append(step)
            latest.append(last)
            infos.append(info)
        rewards = np.array([step.reward for step in steps], np.float32)
        return self._envs.batch(latest), rewards, np.array([step.end for step in steps], np.bool_), infos

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"The render mode is {self.render_mode}, and images need `rgb_array`.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._access("has", attr_name, None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._access("get", attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._access("set_outer", attr_name, indices, (value,))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list:
        return self._access("method", method_name, indices, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Classes are compared by their modules and names."""
        name = f"{wrapper_class.__module__}.{wrapper_class.__name__}"
        return [name in names for names in self._access("wrappers", "wrappers", indices)]

    def _access(self, access: Any, name: str, indices: VecEnvIndices, args: tuple = (), kwargs: Any = None) -> list:
        try:
            slots = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        except IndexError:
            raise usage_error(IndexError, f"There are {self.num_envs} envs, so {indices!r:.80} names none.") from None
        if self._stepping and not self._answers:
            self._answers = self._envs.finish()
        return self._envs.access(access, name, slots, args, kwargs)

    def close(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_observations(space: gymnasium.Space) -> None:
    parts: Any = space.values() if isinstance(space, spaces.Dict) else [space]
    for part in space.spaces if isinstance(space, spaces.Tuple) else parts:
        if isinstance(part, spaces.Dict | spaces.Tuple):
            message = "Stable-Baselines3 takes no nested observation space. Flatten it in a wrapper."
            raise usage_error(NotImplementedError, message)
        if isinstance(part, spaces.Text | spaces.Sequence):
            message = "Stable-Baselines3 takes no Text or Sequence. Leave out its key with `drop_obs`, or wrap the env."
            raise usage_error(NotImplementedError, message)
