"""A run's metrics.jsonl, read as curves over its steps."""

import contextlib
import functools
import io
import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollmq.schemas.errors import Error
from rollmq.schemas.run_file_names import METRICS

Curve = np.ndarray  # a row for each point, with its steps and its value

CHUNK_BYTES = 256 << 10  # small enough for its lines to stay in the CPU's cache
MAX_DEPTH = 20
_ABSENT = math.inf  # in a column. JSON has no such number
_decode = msgspec.json.Decoder(dict).decode
_UNREADABLE = msgspec.DecodeError, UnicodeError, RecursionError


def scalars(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The finite numbers of one line. Those of a policy or a task are named with slashes."""
    found: dict[str, float] = {}
    for name, value in metrics.items():
        if _is_number(value):
            found[f"{prefix}{name}"] = value
        else:
            found |= scalars(_entries(name, value), f"{prefix}{name}/")
    return found


def last_line(folder: Path) -> dict[str, float]:
    """The numbers of the last line that can be read, without reading the whole file."""
    with contextlib.suppress(OSError), (folder / METRICS).open("rb") as file:
        size = file.seek(0, 2)
        for length in (4 << 10, 4 << 20):
            file.seek(max(size - length, 0))
            for line in reversed(file.read().split(b"\n")[size > length : -1]):
                with contextlib.suppress(*_UNREADABLE):
                    if "steps" in (found := scalars(_decode(line))):
                        return found
    return {}


class _Points:
    """A curve that has room to grow."""

    def __init__(self) -> None:
        self.array, self.count = np.empty((2, 0)), 0

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        end = self.count + len(steps)
        if end > self.array.shape[1]:
            larger = np.empty((2, 2 * end))
            larger[:, : self.count] = self.array[:, : self.count]
            self.array = larger
        self.array[0, self.count : end], self.array[1, self.count : end] = steps, values
        self.count = end

    @property
    def curve(self) -> Curve:
        return self.array[:, : self.count].T


class Curves:
    """Follows the file as it grows, as `iteration.log` rewrites its last line, and as a resume trims it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
        self._forget()

    def _forget(self) -> None:
        self._points: dict[str, _Points] = {}
        self._nulls: dict[str, _Points] = {}
        self._offset, self._lines, self._settled = 0, 0, b""  # up to the line before the last, and that line
        self._unsettled: list[_Points] = []  # the curves that end in a point of the last line
        self._damaged: list[int] = []  # the numbers of such lines

    @property
    def damage(self) -> str:
        """Says which lines the last `read` has left out, if any."""
        if not self._damaged:
            return ""
        more = f", like {len(self._damaged) - 1:,} more" * (len(self._damaged) > 1)
        return f"Line {self._damaged[0]} of {self._path} is damaged, and is left out{more}."

    @property
    def nulls(self) -> dict[str, Curve]:
        """Where the last `read` found a metric to be null, which is how the file has NaN and infinity. Values are 0."""
        return {name: one.curve for name, one in self._nulls.items() if one.count}

    def read(self) -> dict[str, Curve]:
        """The arrays hold until the next call."""
        while self._unsettled:
            self._unsettled.pop().count -= 1
        if self._damaged and self._damaged[-1] > self._lines:
            self._damaged.pop()
        try:
            with self._path.open("rb") as file:
                self._read(file)
        except FileNotFoundError:
            self._forget()
        except OSError as error:
            raise Error(f"Cannot read {self._path}: {error.strerror}.") from None
        return {name: one.curve for name, one in self._points.items() if one.count}

    def _read(self, file: io.BufferedReader) -> None:
        file.seek(self._offset - len(self._settled))
        if file.read(len(self._settled)) != self._settled:
            self._forget()
        file.seek(self._offset)
        last: list[bytes] = []
        has_more = True
        while has_more and (lines := file.readlines(CHUNK_BYTES)):
            has_more = bool(file.peek(1))  # asked now, because the last line may grow while these are decoded
            if not lines[-1].endswith(b"\n"):
                lines, has_more = lines[:-1], False
            lines = last + lines
            settled, last = lines[:-1], lines[-1:]
            if settled:
                self._add(settled)
                self._offset += sum(map(len, settled))
                self._lines, self._settled = self._lines + len(settled), settled[-1]
        self._unsettled = self._add(last)

    def _add(self, lines: list[bytes]) -> list[_Points]:
        """Returns the curves that have grown."""
        rows = []
        for number, line in enumerate(lines, self._lines + 1):
            try:
                row = _decode(line)
                if 0 <= row["steps"] < 1 << 63:
                    rows.append(row)
                    continue
            except (*_UNREADABLE, KeyError, TypeError):
                pass
            self._damaged.append(number)
        steps, grown = np.array([row.pop("steps") for row in rows], float), []
        for name, values in _columns(rows, ""):
            if (finite := np.isfinite(values)).any():
                grown.append(self._points.setdefault(name, _Points()))
                grown[-1].add(steps[finite], values[finite])
            if (null := np.isnan(values)).any():
                grown.append(self._nulls.setdefault(name, _Points()))
                grown[-1].add(steps[null], np.zeros(null.sum()))
        return grown


def _columns(rows: Sequence[dict], prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    """What `scalars` finds in these lines, taken by the column, which is many times faster. Null is NaN."""
    keys: dict = functools.reduce(operator.ior, rows, {})
    for key in keys:
        try:
            values = np.fromiter(map(dict.get, rows, repeat(key), repeat(_ABSENT)), float, len(rows))
        except (TypeError, ValueError, OverflowError):
            column = [row.get(key, _ABSENT) for row in rows]
            if prefix.count("/") < MAX_DEPTH:
                yield from _columns([_entries(key, value) for value in column], f"{prefix}{key}/")
            values = np.array([value if value is None or _is_number(value) else _ABSENT for value in column], float)
        yield f"{prefix}{key}", values


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _entries(key: Any, value: Any) -> dict:
    if isinstance(value, list) and key != "slot_shares":
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}
