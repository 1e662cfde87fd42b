"""A run's speed: the mean that summaries and metrics report, and the present one, which gives the time left."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

PRESENT_SECONDS = 10.0
_SPACING = 0.1  # between the marks that are kept, which bounds their number


class _Mark(NamedTuple):
    time: float
    steps: int
    share: float


class Throughput:
    """Both speeds count from the end of the first iteration on, so that start-up is left out."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.value = 0.0
        self._clock, self._created = clock, clock()
        self._first: tuple[float, int] | None = None
        self._start: tuple[int, float | None] = 0, None
        self._recent: tuple[_Mark, ...] = ()  # replaced whole, because other threads read it

    def start_at(self, steps: int, share: float | None) -> None:
        self._start = steps, share

    def mark(self, steps: int, steps_before: int, share: float = 0.0) -> float:
        """At the end of each iteration. Returns the mean speed."""
        since, base = self._first or (self._created, steps_before)
        now, recent = self._clock(), self._recent
        self.value, self._first = (steps - base) / (now - since), self._first or (now, steps)
        if len(recent) > 1 and recent[-1].time - recent[-2].time < _SPACING:
            recent = recent[:-1]
        self._recent = _window((*recent, _Mark(now, steps, share)), now)
        return self.value

    def present(self) -> dict[str, Any]:
        """Over the last ten seconds, or the last iteration if that is longer. It falls while the next is overdue."""
        recent, speed, left = self._recent, None, None
        steps, share = recent[-1][1:] if recent else self._start
        if len(recent) > 1:
            last = recent[-1]
            usual = (last.time - recent[0].time) / (len(recent) - 1)
            waited = self._clock() - last.time
            end = last.time + max(waited - usual, 0.0)
            first = _window(recent, end)[0]
            speed = (last.steps - first.steps) / (end - first.time)
            if last.share > first.share:
                left = (1 - last.share) * (end - first.time) / (last.share - first.share)
                left = max(left - min(waited, usual), 0.0)
        share = None if share is None else min(share, 1.0)
        return {"steps": steps, "share_done": share, "present_steps_per_second": speed, "seconds_left": left}


def _window(marks: tuple[_Mark, ...], end: float) -> tuple[_Mark, ...]:
    while len(marks) > 2 and marks[1].time <= end - PRESENT_SECONDS:
        marks = marks[1:]
    return marks
