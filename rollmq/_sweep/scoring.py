"""From a run's metrics.jsonl to its score, and to the scores on its way by which it may be pruned."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rollmq._monitor.curves import Curve, scalars
from rollmq.schemas.errors import Error, suggest
from rollmq.schemas.run_file_names import METRICS

TENTHS = 10
FIRST_JUDGED_TENTH = 3  # early scores say little about late ones

_ABSENT = object()
Tenths = Sequence[float | None]


def final_score(folder: Path, metric: str) -> float:
    """From the last line that has the metric. If that has no number, an earlier one does not stand in for it."""
    lines = (folder / METRICS).read_bytes().splitlines()
    names: set[str] = set()
    for line in map(msgspec.json.decode, reversed(lines)):
        value = _look_up(line, metric)
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value)
        if value is not _ABSENT:
            why = " It has none until an episode has ended." * (value is None and "return" in metric)
            raise Error(f"Its last {metric} is {'NaN' if value is None else f'{value!r:.40}'}, not a number.{why}")
        names |= scalars(line).keys()
    advice = "Lower --eval-every." if metric.startswith("eval/") and "eval/mean_return" not in names else ""
    raise Error(f"It never reported {metric}. {advice or suggest(metric, names)}")


def _look_up(values: Any, name: str) -> Any:
    """Slashes lead to a policy's or a task's value, as they do in `scalars`."""
    if isinstance(values, list):
        values = {str(index): value for index, value in enumerate(values)}
    if not isinstance(values, dict):
        return _ABSENT
    if name in values:
        return values[name]
    first, _, rest = name.partition("/")
    return _look_up(values.get(first), rest)


def at_tenths(curves: Mapping[str, Curve], metric: str, steps: int, iterations: int | None) -> tuple[float | None, ...]:
    """The metric's latest value at each tenth that a run of this length has reached, or None if it had none yet."""
    lines: Any = curves.get("iteration", [])
    curve = [(at, at) for at, _ in lines] if metric == "steps" else curves.get(metric, [])
    found = []
    for tenth in range(1, TENTHS + 1):
        wanted: float = tenth * (iterations or steps)
        index = bisect.bisect_left(lines, wanted, key=lambda line: line[1 if iterations else 0] * TENTHS)
        if index == len(lines):
            break
        count = bisect.bisect_right(curve, lines[index][0], key=lambda point: point[0])
        found.append(float(curve[count - 1][1]) if count else None)
    return tuple(found)


def stages(runs: Sequence[Tenths], seeds: int) -> dict[int, float]:
    """The points at which a trial may be pruned, with its score at each: the mean over its seeds so far."""
    found = {}
    for place, run in enumerate(runs):
        for tenth in range(FIRST_JUDGED_TENTH, len(run) + 1):
            scores = [other[tenth - 1] if tenth <= len(other) else None for other in runs[: place + 1]]
            if (stage := place * TENTHS + tenth) < seeds * TENTHS and None not in scores:
                found[stage] = statistics.fmean(scores)  # type: ignore[arg-type]
    return found
