"""The search space: what its TOML file may say, and the values that each of its settings can take."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from rollmq._config.loading import setting_names
from rollmq._config.per_command_settings import NOT_SWEPT
from rollmq.schemas.errors import UsageError, suggest
from rollmq.schemas.settings import TrainSettings

_FIELDS = {field.name: field for field in dataclasses.fields(TrainSettings)}
_TABLES = [name for name, field in _FIELDS.items() if field.default_factory is dict]
# Of the settings that a resumed run may change, only these bear on what it learns.
_SEARCHED_THOUGH_NOT_FIXED = ("steps", "iterations", "init_from")
_FORMS = "Write { choices = [A, B] }, or { low = A, high = B } with log = true or step = S if you like."


class Choices(Struct, frozen=True, forbid_unknown_fields=True, tag="choices", tag_field="kind"):
    choices: list[Any]

    @property
    def size(self) -> float:
        return len(self.choices)

    def value(self, index: int) -> Any:
        return self.choices[index]

    def samples(self) -> list[Any]:
        return self.choices


class Range(Struct, frozen=True, forbid_unknown_fields=True, tag="range", tag_field="kind"):
    """Both ends belong to it. It holds whole numbers if its ends and any step are written as such."""

    low: int | float
    high: int | float
    log: bool = False
    step: int | float | None = None

    @property
    def is_whole(self) -> bool:
        return all(isinstance(number, int) for number in (self.low, self.high, self.step or 1))

    @property
    def size(self) -> float:
        if not (self.is_whole or self.step):
            return math.inf
        return int(_steps(self)) + 1

    def value(self, index: int) -> int | float:
        """In decimal arithmetic, so that the fourth of 0, 0.1 and so on is 0.3."""
        value = _exact(self.low) + index * _exact(self.step or 1)
        return int(value) if self.is_whole else float(value)

    def samples(self) -> list[Any]:
        """Its ends, and a value between them, which shows whether a setting takes fractions."""
        if math.isinf(self.size):
            return [float(self.low), float(self.high), self.low + (self.high - self.low) / math.pi]
        return [self.value(index) for index in dict.fromkeys((0, int(self.size) - 1, 1))]


Space = dict[str, Choices | Range]  # by a name such as "horizon" or "set.lr"
Values = dict[str, Any]  # one trial's, by the same names


def _exact(number: float) -> Decimal:
    return Decimal(str(number))


def _steps(span: Range) -> Decimal:
    return (_exact(span.high) - _exact(span.low)) / _exact(span.step or 1)


def parse_space(written: Mapping[str, Any], file: str) -> Space:
    space: Space = {}
    try:
        for name, entry in _entries(written):
            if name in space:
                raise UsageError(f"{name} is given twice, in two spellings. Remove one.")
            space[name] = _dimension(name, entry)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    if not space:
        raise UsageError(
            f"{file} names no setting to search. Add a line such as: set.lr = {{ low = 1e-4, high = 1e-2 }}"
        )
    return space


def _entries(written: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, entry in written.items():
        first, dot, rest = key.partition(".")
        setting = _setting(first)
        if setting not in _TABLES:
            if dot:
                raise UsageError(f"{first} is one value, so it has no key {rest!r}.")
            yield setting, entry
            continue
        if not (dot or isinstance(entry, dict)):
            raise UsageError(f"{key} is a table. Name one of its keys, as in {key}.KEY = {{ choices = [A, B] }}.")
        for inner, value in ({rest: entry} if dot else entry).items():
            yield f"{setting}.{inner.replace('-', '_') if setting == 'set' else inner}", value


def _setting(key: str) -> str:
    name = setting_names(TrainSettings).get(key.replace("-", "_"))
    if name is None:
        advice = suggest(key, filter(_may_be_searched, _FIELDS))
        raise UsageError(f"Unknown setting {key!r}. {advice} An algorithm's own settings are written as set.{key}.")
    if name == "seed":
        raise UsageError("A search over seeds finds only a lucky one. Give each trial several with --seeds.")
    if not _may_be_searched(name):
        raise UsageError(f"{key} cannot be searched, because it must be the same in all trials. Give it as a flag.")
    return name


def _may_be_searched(name: str) -> bool:
    shapes_result = _FIELDS[name].metadata["fixed"] or name in _SEARCHED_THOUGH_NOT_FIXED
    return shapes_result and name not in ("seed", *NOT_SWEPT)


def _dimension(name: str, entry: Any) -> Choices | Range:
    if not isinstance(entry, dict):
        same = "" if isinstance(entry, list) else " A value that all trials share goes in a flag, or in --config."
        raise UsageError(f"{name} = {entry!r:.80} is neither choices nor a range. {_FORMS}{same}")
    try:
        found = msgspec.convert(entry, Choices) if "choices" in entry else msgspec.convert(entry, Range)
    except msgspec.ValidationError as error:
        raise UsageError(f"{name}: {str(error).replace('`', '').replace('$.', '')}. {_FORMS}") from None
    if problem := _problem_of_choices(found.choices) if isinstance(found, Choices) else _problem_of_range(found):
        raise UsageError(f"{name}: {problem}.")
    return found


def _problem_of_choices(choices: Sequence[Any]) -> str:
    try:
        texts = list(map(canonical, choices))
    except TypeError:
        return "a choice is a date or a time. Put it in quotes"
    if not texts:
        return "there are no choices. List some, or remove the line"
    return next((f"{text} is listed twice. Remove one" for text in texts if texts.count(text) > 1), "")


def _problem_of_range(span: Range) -> str:
    if not all(abs(number) < 1e300 for number in (span.low, span.high, span.step or 0)):
        return "low, high and step must be finite numbers"
    if span.low >= span.high:
        return f"low ({span.low}) must be below high ({span.high})"
    if span.log and span.low <= 0:
        return "with log = true, low must be above 0"
    if span.step is None:
        return ""
    if span.log:
        return "a range has either log = true or a step. Remove one, or list the values as choices"
    if span.step <= 0:
        return "step must be above 0"
    if _steps(span) != int(_steps(span)):
        return f"steps of {span.step} from {span.low} never reach {span.high}. Change one of the three"
    return ""


def canonical(value: Any) -> str:
    """Equal for equal values. Python's own == takes 1 for true, and no NaN for itself."""
    return json.dumps(value, sort_keys=True)


def with_values(base: Mapping[str, Any], values: Values) -> dict[str, Any]:
    """The settings of a trial."""
    settings = dict(base)
    for name, value in values.items():
        setting, dot, key = name.partition(".")
        settings[setting] = settings.get(setting, {}) | {key: value} if dot else value
    return settings


def describe(values: Values) -> str:
    return ", ".join(f"{name}={show(value)}" for name, value in values.items())


def show(value: Any) -> str:
    """For people to read. A trial's config file has all the digits."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
