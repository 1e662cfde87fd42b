"""Ctrl-C, SIGTERM, SIGHUP and Ctrl-Break all stop a command by KeyboardInterrupt, and in the end by force."""

import atexit
import contextlib
import functools
import os
import signal
import socket
import threading
import time
from typing import Any, NoReturn

from rollmq.brokers.system import INTERRUPTS

STOP_SECONDS = 60.0  # from the first signal to the end of the process
STATUS = 130


class _StopDeadline:
    """A thread, because Python runs no handler while the main thread is inside compiled code."""

    def __init__(self) -> None:
        self.extra_seconds = 0.0
        self._reader, self.writer = socket.socketpair()
        self.writer.setblocking(False)
        threading.Thread(target=self._watch, name="rollmq-stop", daemon=True).start()
        if hasattr(os, "register_at_fork"):  # a signal to a fork is not one to this process
            os.register_at_fork(after_in_child=self._leave_to_parent)
        atexit.register(_set_handlers, signal.SIG_IGN)  # or Python would put back handlers that end the process

    def _leave_to_parent(self) -> None:
        signal.set_wakeup_fd(-1)
        self.writer.close()

    def _watch(self) -> None:
        # Python writes the number of every signal that has a handler, also if that is a library's own.
        while signal.getsignal(self._reader.recv(1)[0]) not in (_interrupt, _note):
            pass
        time.sleep(seconds := STOP_SECONDS + self.extra_seconds)
        threading.Timer(1, os._exit, [STATUS]).start()  # nobody may be reading stderr
        with contextlib.suppress(OSError):
            message = f"Error: rollmq has not stopped in {seconds:g} s, so it ends now. Saved checkpoints are whole.\n"
            os.write(2, message.encode())
        os._exit(STATUS)


_deadline = functools.cache(_StopDeadline)


def handle_interrupts() -> None:
    signal.set_wakeup_fd(_deadline().writer.fileno(), warn_on_full_buffer=False)
    _set_handlers(_interrupt)


def ignore_interrupts() -> None:
    """For the time of saving and closing. A signal still starts the deadline."""
    _set_handlers(_note)


def allow_longer_stop(seconds: float) -> None:
    _deadline().extra_seconds = seconds


def _set_handlers(handler: Any) -> None:
    for number in INTERRUPTS:
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, handler)


def _note(number: int, _: Any) -> None:
    with contextlib.suppress(OSError):
        _deadline().writer.send(bytes([number]))  # a library may have taken the wake-up descriptor


def _interrupt(number: int, frame: Any) -> NoReturn:
    ignore_interrupts()
    _note(number, frame)
    raise KeyboardInterrupt
