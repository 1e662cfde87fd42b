"""How a process that runs envs is told to stop. Envs often take SIGTERM and SIGALRM, so it relies on neither."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from rollmq.brokers.system import STOP, interrupt_main_thread


class StopRequest:
    """Calls `soon` at the first signal, and `now` if the process has not reached `cancel` within the grace time."""

    def __init__(self, grace_seconds: float, soon: Callable[[], None], now: Callable[[], None]) -> None:
        self.made = False
        self._soon, self._now, self._overdue, self._cancelled = soon, now, False, False
        self._timer = threading.Timer(grace_seconds, self._interrupt)
        self._timer.daemon = True

    def listen(self) -> None:
        for number in (STOP, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._handle)

    def cancel(self) -> None:
        """From here on, signals interrupt nothing."""
        self._cancelled = True
        self._timer.cancel()

    def _handle(self, *_: Any) -> None:
        if self._cancelled:
            return
        if self._overdue:
            self._cancelled = True
            self._now()
        elif not self.made:
            self.made = True
            self._timer.start()
            self._soon()

    def _interrupt(self) -> None:
        self._overdue = True
        interrupt_main_thread()
