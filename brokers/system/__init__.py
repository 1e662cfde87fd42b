"""All that differs between operating systems. `posix.py` says what each name is for, and `windows.py` has the same."""

import sys

from rollmq.schemas.errors import UsageError

if sys.platform == "win32":
    from rollmq.brokers.system.windows import *  # noqa: F403
else:
    from rollmq.brokers.system.posix import *  # noqa: F403


def refuse_on_windows(what: str, instead: str) -> None:
    if WINDOWS:  # noqa: F405
        raise UsageError(f"{what} does not run on Windows. {instead}")
