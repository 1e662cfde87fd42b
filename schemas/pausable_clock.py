"""Time as deadlines count it."""


class PausableClock:
    """Counts only time during which its owner ran, so that waking from a pause expires nobody else's deadline."""

    MAX_GAP = 0.5

    def __init__(self, now: float) -> None:
        self._last = now
        self.now = 0.0

    def advance(self, now: float, running: bool = True) -> float:
        if running:
            self.now += min(now - self._last, self.MAX_GAP)
        self._last = now
        return self.now
