"""A run's metrics.jsonl, read as curves over its steps."""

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
    """Follows the file as it grows, and as a resume trims it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
        self._forget()

    def _forget(self) -> None:
        self._curves: dict[str, Curve] = {}
        self._offset, self._lines, self._last = 0, 0, b""

    def read(self) -> dict[str, Curve]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last))
                if file.read(len(self._last)) != self._last:
                    self._forget()
                file.seek(self._offset)
                for line in file:
                    if line.endswith(b"\n"):
                        self._add(line)
        except FileNotFoundError:
            self._forget()
        except OSError as error:
            raise Error(f"Cannot read {self._path}: {error.strerror}.") from None
        return self._curves

    def _add(self, line: bytes) -> None:
        try:
            figures = scalars(msgspec.json.decode(line, type=dict))
            steps = figures.pop("steps")
        except (msgspec.DecodeError, UnicodeError, KeyError, RecursionError):
            raise Error(f"Line {self._lines + 1} of {self._path} is damaged. Restore it, or remove it.") from None
        for name, value in figures.items():
            self._curves.setdefault(name, []).append((steps, value))
        self._offset, self._lines, self._last = self._offset + len(line), self._lines + 1, line


def thinned(curve: Curve, points: int) -> Curve:
    """Evenly spaced points that include the newest."""
    return curve[:: -math.ceil(len(curve) / points)][::-1]
