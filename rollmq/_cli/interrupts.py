"""Ctrl-C, SIGTERM and SIGHUP all stop a command in the same way, by KeyboardInterrupt."""

import signal
from typing import Any, NoReturn

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def handle_interrupts() -> None:
    for number in _SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, _interrupt)


def ignore_interrupts() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(*_: Any) -> NoReturn:
    ignore_interrupts()  # all that follows is saving and closing, which have deadlines
    raise KeyboardInterrupt
