"""Ctrl-C, SIGTERM, SIGHUP and Ctrl-Break all stop a command in the same way, by KeyboardInterrupt."""

import signal
from typing import Any, NoReturn

from rollmq.brokers.system import INTERRUPTS


def handle_interrupts() -> None:
    for number in INTERRUPTS:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, _interrupt)


def ignore_interrupts() -> None:
    for number in INTERRUPTS:
        signal.signal(number, signal.SIG_IGN)


def _interrupt(*_: Any) -> NoReturn:
    ignore_interrupts()  # all that follows is saving and closing, which have deadlines
    raise KeyboardInterrupt
