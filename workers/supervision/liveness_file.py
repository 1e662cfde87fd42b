"""The file that `--heartbeat` touches, for a container engine's liveness probe."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from rollmq.schemas.errors import UsageError


def liveness_probe(file: str | None) -> Callable[[], None]:
    """A function for a loop to call as often as it likes."""
    if not file:
        return lambda: None
    path, due = Path(file).expanduser().absolute(), 0.0
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise UsageError(f"Cannot write {path}. Give --heartbeat a file in a folder that exists.")

    def touch() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 1
            with contextlib.suppress(OSError):
                path.touch()

    return touch
