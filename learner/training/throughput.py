"""The speed that summaries and metrics report."""

import time


class Throughput:
    """Steps per second from the end of the first iteration on, so that start-up is left out."""

    def __init__(self) -> None:
        self.value = 0.0
        self._created = time.perf_counter()
        self._first: tuple[float, int] | None = None

    def mark(self, steps: int, steps_before: int) -> float:
        since, base = self._first or (self._created, steps_before)
        now = time.perf_counter()
        self.value, self._first = (steps - base) / (now - since), self._first or (now, steps)
        return self.value
