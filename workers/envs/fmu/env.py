"""The Gymnasium env that steps an FMU."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollmq.schemas.errors import UsageError
from rollmq.workers.envs.fmu.expressions import Term
from rollmq.workers.envs.fmu.instance import Instance, ModelFailure
from rollmq.workers.envs.fmu.model import Model, read_model
from rollmq.workers.envs.fmu.problem import TIME, Range, pose_problem, start_values


def fmu_factory(path: Path) -> Callable[..., "FmuEnv"]:
    """No argument can name another file, because arguments may come from the network."""
    model = read_model(path)
    return lambda **arguments: FmuEnv(model, arguments)


class FmuEnv(gymnasium.Env):
    def __init__(self, model: Model, arguments: dict[str, Any]) -> None:
        self._model, self._problem = model, (problem := pose_problem(model, arguments))
        self.observation_space = spaces.Box(-np.inf, np.inf, (sum(one.size for one in problem.outputs),))
        self.action_space = _action_space(problem.inputs)
        self._instance = Instance(model)
        self._steps = 0
        self._values: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """`options` is a task, which holds start values."""
        super().reset(seed=seed)
        problem = self._problem
        start = problem.start | {one.variable: one.draw(self.np_random) for one in problem.random_start}
        start |= start_values(self._model, options or {})
        # The model adds a step to the time itself, and must not pass the stop time by a rounding error.
        stop = max(problem.time(problem.steps), problem.time(problem.steps - 1) + problem.step_size)
        self._steps = 0
        try:
            self._instance.begin(start, problem.start_time, stop, problem.tolerance)
            self._read()
        except ModelFailure as failure:
            given = f" from {_listed(start.items())}" if start else ""
            raise ModelFailure(f"{self._model.name} did not start{given}: {failure}", failure.fatal) from None
        return self._observation(), dict(self._values)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        problem, time = self._problem, self._problem.time(self._steps)
        inputs = [
            (one.variable, _elements(one, part)) for one, part in zip(problem.inputs, self._parts(action), strict=True)
        ]
        self._steps += 1
        try:
            ended = self._instance.step(inputs, time, problem.step_size)
            self._read()
        except ModelFailure as failure:
            if problem.failure_reward is not None and not failure.fatal:
                return self._observation(), problem.failure_reward, True, False, {"failed": True}
            advice = "" if failure.fatal else ". To end just the episode, give --env-arg failure_reward=NUMBER"
            message = f"{self._model.name} failed at {time:g} s with {_listed(inputs):.100}: {failure}{advice}"
            raise ModelFailure(message, failure.fatal) from None
        reward = self._evaluated("reward", problem.reward)
        terminated = ended or bool(problem.terminate and self._evaluated("terminate", problem.terminate))
        info = self._values | ({} if problem.failure_reward is None else {"failed": False})
        return self._observation(), reward, terminated, not terminated and self._steps >= problem.steps, info

    def close(self) -> None:
        self._instance.close()

    def _parts(self, action: Any) -> list[Any]:
        """One for each input."""
        inputs = self._problem.inputs
        if isinstance(self.action_space, spaces.Dict):
            return [action[one.variable.name] for one in inputs]
        if len(inputs) == 1:
            return [action]
        return np.split(np.asarray(action), np.cumsum([one.variable.size for one in inputs[:-1]]))

    def _read(self) -> None:
        values = self._instance.get(self._problem.read)
        for name, value in values.items():
            if not (np.isfinite(value).all() if isinstance(value, np.ndarray) else math.isfinite(value)):
                raise ModelFailure(f"{name} is {value}")
        self._values = {TIME: self._problem.time(self._steps)} | values

    def _observation(self) -> np.ndarray:
        observed: list[Any] = []
        for one in self._problem.outputs:
            observed += self._values[one.name].flat if one.shape else [self._values[one.name]]
        return np.array(observed, np.float32)

    def _evaluated(self, argument: str, expression: Term) -> float:
        try:
            return expression(self._values)
        except (ArithmeticError, ValueError) as error:
            raise UsageError(f"--env-arg {argument} has no value ({error}) at {self._values!s:.300}") from None


def _action_space(inputs: list[Range]) -> spaces.Space:
    """The plainest that fits, because SAC needs a Box and DQN a Discrete."""
    if all(one.variable.kind is float for one in inputs):
        return _box(inputs)
    parts = [(one.variable.name, _box([one]) if one.variable.kind is float else _choices(one)) for one in inputs]
    return parts[0][1] if len(parts) == 1 else spaces.Dict(parts)


def _box(inputs: list[Range]) -> spaces.Space:
    sizes = [one.variable.size for one in inputs]
    low, high = np.repeat(np.array([(one.low, one.high) for one in inputs], np.float32), sizes, axis=0).T
    return spaces.Box(low, high)


def _choices(one: Range) -> spaces.Space:
    count, size = one.high - one.low + 1, one.variable.size
    if one.variable.shape:
        return spaces.MultiDiscrete([count] * size, start=[one.low] * size)
    return spaces.Discrete(count, start=one.low)


def _elements(one: Range, part: Any) -> list[Any]:
    """Clipped again, because a bound as a float32 may lie just outside the model's."""
    return [min(max(element, one.low), one.high) for element in np.ravel(part).tolist()]


def _listed(values: Any) -> str:
    return ", ".join(f"{one.name}={elements if one.shape else elements[0]}" for one, elements in values)
