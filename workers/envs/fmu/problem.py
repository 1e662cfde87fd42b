"""From an FMU's env arguments to the problem that they pose: actions, observations, rewards and episodes."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rollmq.schemas.errors import UsageError, suggest
from rollmq.workers.envs.fmu.expressions import Term, parse_expression
from rollmq.workers.envs.fmu.model import Model, Variable

MAX_CHOICES = 1000  # of an integer input
TIME = "time"


class Arguments(msgspec.Struct, frozen=True):
    """docs/how-to/simulators/fmu.md describes each."""

    reward: str | float | None = None
    inputs: str | list[str] | None = None
    outputs: str | list[str] | None = None
    bounds: dict[str, Any] = {}
    step_size: float | None = None
    start_time: float = 0.0
    stop_time: float | None = None
    tolerance: float | None = None
    terminate: str | None = None
    start: dict[str, Any] = {}
    random_start: dict[str, Any] = {}
    failure_reward: float | None = None


class Range(NamedTuple):
    variable: Variable
    low: Any
    high: Any

    def draw(self, generator: np.random.Generator) -> list[Any]:
        if self.variable.kind is float:
            return generator.uniform(self.low, self.high, self.variable.size).tolist()
        return generator.integers(self.low, self.high, self.variable.size, endpoint=True).tolist()


@dataclass(frozen=True)
class Problem:
    inputs: list[Range]
    outputs: list[Variable]
    read: list[Variable]  # the outputs, and what the expressions name
    reward: Term
    terminate: Term | None
    start: dict[Variable, list[Any]]
    random_start: list[Range]
    start_time: float
    step_size: float
    steps: int  # of an episode, at most
    tolerance: float | None
    failure_reward: float | None

    def time(self, step: int) -> float:
        return self.start_time + step * self.step_size


def pose_problem(model: Model, given: Mapping[str, Any]) -> Problem:
    arguments = _converted({**model.defaults, **given})
    with _about("inputs"):
        inputs = _numbers(model, arguments.inputs, "input")
        for one in (one for one in inputs if not one.takes_actions):
            raise UsageError(f"{one.name} is neither an input nor a tunable parameter, so no action can set it.")
    with _about("bounds"):
        bounds = {one.variable: one for one in _ranges(model, arguments.bounds)}
        for one in (one for one in bounds if one not in inputs):
            raise UsageError(f"{one.name} is not among the inputs.")
        ranges = [_action_range(bounds.get(one) or Range(one, one.low, one.high)) for one in inputs]
    with _about("outputs"):
        read = list(outputs := _numbers(model, arguments.outputs, "output"))
    with _about("reward"):
        if arguments.reward is None:
            raise UsageError(f"an FMU has no reward of its own. Give one, as in reward='-abs({outputs[0].name})'.")
        reward = _expression(model, str(arguments.reward), read)
    with _about("terminate"):
        terminate = None if arguments.terminate is None else _expression(model, arguments.terminate, read)
    with _about("start"):
        start = start_values(model, arguments.start)
    with _about("random_start"):
        # Sorted, because the order of a table's keys must not change what a seed draws.
        random_start = sorted(_ranges(model, arguments.random_start), key=lambda one: one.variable.name)
        for one in (one.variable for one in random_start if _settable(one.variable) in start):
            raise UsageError(f"{one.name} is in `start` too. Leave it out of one of them.")
    timing = _timing(model, arguments)
    return Problem(
        ranges,
        outputs,
        read,
        reward,
        terminate,
        start,
        random_start,
        *timing,
        arguments.tolerance,
        arguments.failure_reward,
    )


def start_values(model: Model, given: Mapping[str, Any]) -> dict[Variable, list[Any]]:
    return {(one := _settable(model.variable(name))): one.checked(value) for name, value in _flat(given)}


@contextlib.contextmanager
def _about(argument: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"--env-arg {argument}: {error}") from None


def _converted(given: Mapping[str, Any]) -> Arguments:
    fields, values = {field.name: field.type for field in msgspec.structs.fields(Arguments)}, {}
    for name, value in given.items():
        with _about(name):
            if name not in fields:
                raise UsageError(f"an FMU takes no such argument. {suggest(name, fields)}")
            try:
                values[name] = msgspec.convert(value.item() if isinstance(value, np.generic) else value, fields[name])
            except msgspec.ValidationError as error:
                raise UsageError(f"{error}: {value!r:.80}.") from None
            if isinstance(values[name], float) and not math.isfinite(values[name]):
                raise UsageError(f"it must be finite, not {value}.")
            if name in ("step_size", "tolerance") and value is not None and value <= 0:
                raise UsageError(f"it must be above 0, not {value}.")
    return Arguments(**values)


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML makes nested tables of a name with dots."""
    for name, value in table.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def _numbers(model: Model, names: str | list[str] | None, causality: str) -> list[Variable]:
    if names is None:
        names = [name for name in model.names(causality) if model.variables[name].kind in (float, int, bool)]
    elif isinstance(names, str):
        names = [names] if names in model.variables else [one.strip() for one in re.split(r",(?![^\[]*\])", names)]
    if not names:
        raise UsageError(f"the env needs an {causality}, and has none. Name at least one variable of {model.name}.")
    for name in (name for name in names if names.count(name) > 1):
        raise UsageError(f"it names {name} twice.")
    return [_number(model.variable(name)) for name in names]


def _number(variable: Variable) -> Variable:
    if variable.kind not in (float, int, bool):
        raise UsageError(f"{variable.name} is a {variable.type}, and only numbers and booleans can be used here.")
    return variable


def _settable(variable: Variable) -> Variable:
    if not variable.takes_start:
        raise UsageError(f"the model computes or fixes {variable.name}, so it takes no start value. Set a parameter.")
    return variable


def _ranges(model: Model, table: Mapping[str, Any]) -> Iterator[Range]:
    for name, pair in _flat(table):
        variable = _number(model.variable(name))
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not all(map(np.isscalar, pair)):
            raise UsageError(f"{name} takes [LOW, HIGH], not {pair!r:.80}.")
        low, high = (variable.checked(end)[0] for end in pair)
        if low >= high:
            raise UsageError(f"the range of {name} must go from low to high, not from {low} to {high}.")
        yield _without_gaps(Range(variable, low, high))


def _action_range(found: Range) -> Range:
    variable, low, high = found
    advice = f"Give it some, as in bounds='{{\"{variable.name}\": [0, 1]}}', or leave it out of `inputs`."
    if not -3e38 < low < high < 3e38:
        raise UsageError(f"the input {variable.name} has no usable bounds in the model. {advice}")
    if variable.kind is not float and high - low >= MAX_CHOICES:
        raise UsageError(f"the integer {variable.name} needs bounds of at most {MAX_CHOICES:,} choices. {advice}")
    return found if variable.kind is float else _without_gaps(Range(variable, int(low), int(high)))


def _without_gaps(found: Range) -> Range:
    variable, low, high = found
    if variable.items and sum(low <= item <= high for item in variable.items) <= high - low:
        raise UsageError(f"{variable.name} is one of {sorted(variable.items)}. Give it a range without a gap.")
    return found


def _expression(model: Model, text: str, read: list[Variable]) -> Term:
    """Adds the variables that it names to `read`."""

    def lookup(name: str) -> Term:
        if name == TIME and name not in model.variables:
            return lambda values: values[TIME]
        index: tuple[int, ...] = ()
        element = re.fullmatch(r"(.+)\[(\d{1,9}(?:,\d{1,9})*)\]", name)
        if element and name not in model.variables and element[1] in model.variables:
            name, index = element[1], tuple(map(int, element[2].split(",")))
        variable = _number(model.variable(name))
        if len(index) != len(variable.shape) or any(i >= size for i, size in zip(index, variable.shape, strict=True)):
            advice = f"Name one element, counted from 0, as in {name}{[0] * len(variable.shape)}."
            raise UsageError(
                f"{name} has the shape {variable.shape}. {advice}" if variable.shape else f"{name} is no array."
            )
        if variable not in read:
            read.append(variable)
        return (lambda values: float(values[name][index])) if index else lambda values: float(values[name])

    return parse_expression(text, lookup)


def _timing(model: Model, arguments: Arguments) -> tuple[float, float, int]:
    for name in ("step_size", "stop_time"):
        if getattr(arguments, name) is None:
            raise UsageError(f"{model.name} suggests no {name.replace('_', ' ')}. Give --env-arg {name}=SECONDS.")
    assert arguments.step_size and arguments.stop_time is not None
    start, stop, step = arguments.start_time, arguments.stop_time, arguments.step_size
    if not 0 < (steps := (stop - start) / step) < 1e15:
        raise UsageError(f"--env-arg stop_time: an episode cannot go from {start:g} s to {stop:g} s by {step:g} s.")
    return start, step, math.ceil(steps * (1 - 1e-12))  # 2.1 / 0.3 is a little over 7
