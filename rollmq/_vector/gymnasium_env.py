"""`rollmq.VectorEnv`: Gymnasium's vector env, with its sub-envs on workers."""

from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate

from rollmq._vector.sub_envs import SubEnvs, info_of, usage_error
from rollmq.schemas.wire.step_messages import TERMINATED, TRUNCATED, Outcome


class VectorEnv(gymnasium.vector.VectorEnv):
    """Its steps are those of `SyncVectorEnv`, whichever workers run the envs, and whichever of them die.

    `env` is what `Sampler` takes, or a list with a function for each env. The other keywords are `Sampler`'s too.
    """

    def __init__(self, env: Any = None, *, autoreset_mode: AutoresetMode | str = "NextStep", **settings: Any) -> None:
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            modes = ", ".join(repr(mode.value) for mode in AutoresetMode)
            raise usage_error(ValueError, f"autoreset_mode is one of {modes}, not {autoreset_mode!r:.80}.") from None
        self._envs = envs = SubEnvs(env, settings)
        self.num_envs, self.render_mode = envs.count, envs.render_mode
        self.metadata = envs.metadata | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = envs.observation_space, envs.action_space
        self.observation_space = batch_space(envs.observation_space, envs.count)
        self.action_space = batch_space(envs.action_space, envs.count)
        self._last: dict[int, Outcome] = {}  # by slot
        self._pending = self._name = ""  # the half that is to be waited for, and the attribute of a call
        self._abandoned = False  # its wait was cut short, so the caller may start again with a reset

    @property
    def inexact_reasons(self) -> tuple[str, ...]:
        """Why the steps so far may differ from those of an unbroken run. It is empty if they do not."""
        return self._envs.inexact_reasons

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """An integer seeds the envs with `seed`, `seed + 1` and so on. `options["reset_mask"]` chooses some of them."""
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        self._check_idle("reset")
        slots: Any = range(self.num_envs)
        if seed is None or isinstance(seed, int | np.integer):
            seed = [None if seed is None else int(seed) + slot for slot in slots]
        if not hasattr(seed, "__len__") or len(seed) != self.num_envs:
            message = f"`seed` is a whole number, or a list whose length must match num_envs={self.num_envs}."
            raise usage_error(ValueError, message)
        if options is not None and "reset_mask" in options:
            slots = self._chosen(options["reset_mask"])
            options = {key: value for key, value in options.items() if key != "reset_mask"}
        self._envs.begin({slot: self._envs.reset_call(slot, seed[slot], options) for slot in slots})
        self._pending = "reset"

    def _chosen(self, mask: Any) -> list[int]:
        name = "`options['reset_mask']`"
        if not isinstance(mask, np.ndarray):
            raise usage_error(TypeError, f"{name} must be a numpy array, got {type(mask)}")
        if mask.shape != (self.num_envs,):
            raise usage_error(ValueError, f"{name} must have shape `({self.num_envs},)`, got {mask.shape}")
        if mask.dtype != np.bool_:
            raise usage_error(TypeError, f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
        if not mask.any():
            message = f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}"
            raise usage_error(ValueError, message)
        if not (self._last or mask.all()):
            raise usage_error(ValueError, f"{name} must choose all envs at the first reset, got {mask}")
        return np.flatnonzero(mask).tolist()

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        answers, infos = self._wait("reset", timeout), {}  # type: ignore[var-annotated]
        for slot in sorted(answers):
            (self._last[slot],) = answers[slot].outcomes
            infos = self._add_info(infos, info_of(self._last[slot]), slot)
        self._pending = ""
        return self._envs.batch([self._last[slot] for slot in range(self.num_envs)]), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Sends the actions, and returns while the envs step."""
        self._check_idle("step")
        envs, mode, calls = self._envs, self.autoreset_mode, {}
        if len(each := list(iterate(self.action_space, actions))) != self.num_envs:
            raise usage_error(ValueError, f"There are {len(each)} actions for {self.num_envs} envs. Give one each.")
        for slot, action in enumerate(each):
            if not (slot in self._last and self._last[slot].end):
                calls[slot] = envs.step_call(slot, action, mode is AutoresetMode.SAME_STEP)
            elif mode is AutoresetMode.NEXT_STEP:
                calls[slot] = envs.reset_call(slot)
            else:
                message = f"The episode of env {slot} has ended, and autoreset is off. Reset it, with a `reset_mask`."
                raise usage_error(AssertionError, message)
        envs.begin(calls)
        self._pending = "step"

    def step_wait(self, timeout: float | None = None) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """After a `rollmq.Timeout`, call it again to go on waiting."""
        answers, infos = self._wait("step", timeout), {}  # type: ignore[var-annotated]
        steps, latest = [], []
        for slot in range(self.num_envs):
            step, last = answers[slot].outcomes[0], answers[slot].outcomes[-1]
            if step is not last:
                final = {"final_obs": self._envs.observation(step), "final_info": info_of(step)}
                infos = self._add_info(infos, final, slot)
            if last.info:
                infos = self._add_info(infos, info_of(last), slot)
            steps.append(step)
            latest.append(last)
        self._last, self._pending = dict(enumerate(latest)), ""
        rewards = np.array([step.reward for step in steps], np.float64)
        terminated = np.array([step.end & TERMINATED for step in steps], np.bool_)
        truncated = np.array([step.end & TRUNCATED for step in steps], np.bool_)
        return self._envs.batch(latest), rewards, terminated, truncated, infos

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a public method of each env, or reads an attribute. Arguments and results must be plain data."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._check_idle("call")
        self._envs.begin_access("call", name, dict.fromkeys(range(self.num_envs), (args, kwargs)))
        self._pending, self._name = "call", name

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        self._wait("call", timeout)
        self._pending = ""
        return tuple(self._envs.finish_access(self._name, range(self.num_envs)))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has a value for each env. Any other value is for all."""
        self._check_idle("set_attr")
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise usage_error(ValueError, f"There are {len(values)} values for {self.num_envs} envs. Give one each.")
        self._envs.begin_access("set", name, {slot: ((value,), {}) for slot, value in enumerate(values)})
        self._envs.finish_access(name, range(self.num_envs))

    def _check_idle(self, wanted: str) -> None:
        if self.closed:
            raise usage_error(ClosedEnvironmentError, "This vector env is closed. Make a new one.")
        if self._pending and self._abandoned and wanted == "reset":
            for slot, answer in self._envs.finish().items():
                self._last.update((slot, outcome) for outcome in answer.outcomes)
            self._pending = ""
        if self._pending:
            message = f"A `{self._pending}` is under way. Call `{self._pending}_wait` before `{wanted}`."
            raise usage_error(AlreadyPendingCallError, message, name=self._pending)

    def _wait(self, half: str, timeout: float | None) -> Any:
        if self._pending != half:
            raise usage_error(NoAsyncCallError, f"Call `{half}_async` before `{half}_wait`.", name=half)
        self._abandoned = True
        answers = self._envs.finish(timeout)
        self._abandoned = False
        return answers

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "_envs"):
            self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
