"""A run's metrics.jsonl, read as curves over its steps."""

import contextlib
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollmq.schemas.errors import Error
from rollmq.schemas.run_file_names import METRICS

Curve = list[tuple[float, float]]


def scalars(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The finite numbers of one line. Those of a policy or a task are named with slashes."""
    found: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, list) and name != "slot_shares":
            value = dict(enumerate(value))
        if isinstance(value, dict):
            found |= scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and math.isfinite(value):
            found[f"{prefix}{name}"] = value
    return found


class Curves:
    """Follows the file as it grows, as `iteration.log` rewrites its last line, and as a resume trims it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
        self._forget()

    def _forget(self) -> None:
        self._curves: dict[str, Curve] = {}
        self._offset, self._lines, self._settled = 0, 0, b""  # up to the line before the last, and that line
        self._unsettled: list[str] = []  # the curves that end in a point of the last line

    def read(self) -> dict[str, Curve]:
        try:
            with contextlib.suppress(Error):  # a line may have changed while it was read
                return self._read()
            return self._read()
        except FileNotFoundError:
            self._forget()
            return self._curves
        except OSError as error:
            raise Error(f"Cannot read {self._path}: {error.strerror}.") from None

    def _read(self) -> dict[str, Curve]:
        while self._unsettled:
            self._curves[name := self._unsettled.pop()].pop()
            if not self._curves[name]:
                del self._curves[name]
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._settled))
            if file.read(len(self._settled)) != self._settled:
                self._forget()
            file.seek(self._offset)
            last = b""
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                if last:
                    self._offset, self._lines, self._settled = self._offset + len(last), self._lines + 1, last
                    self._unsettled = []
                self._unsettled, last = self._add(line), line
        return self._curves

    def _add(self, line: bytes) -> list[str]:
        try:
            figures = scalars(msgspec.json.decode(line, type=dict))
            steps = figures.pop("steps")
        except (msgspec.DecodeError, UnicodeError, KeyError, RecursionError):
            raise Error(f"Line {self._lines + 1} of {self._path} is damaged. Restore it, or remove it.") from None
        for name, value in figures.items():
            self._curves.setdefault(name, []).append((steps, value))
        return list(figures)


def thinned(curve: Curve, points: int) -> Curve:
    """Evenly spaced points that include the newest."""
    return curve[:: -math.ceil(len(curve) / points)][::-1]
