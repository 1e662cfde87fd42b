"""Finds the processes that a test has started, by the tag in their environment."""

import contextlib
import os
import signal
import time
from pathlib import Path

from rollmq.workers.supervision.process_tree import TAG


def tagged(tag):
    """The pids of the live processes whose tag begins so."""
    found, wanted = [], f"\0{TAG}={tag}".encode()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{name}/environ", "rb", 0) as file:
            if wanted in b"\0" + file.read():
                found.append(int(name))
    return found


def check_all_end(find, seconds=15):
    """Fails unless `find` soon returns no pid. Those that it still returns are killed."""
    deadline = time.monotonic() + seconds
    while (left := find()) and time.monotonic() < deadline:
        time.sleep(0.01)
    commands = []
    for pid in left:
        with contextlib.suppress(OSError):
            commands.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "))
            os.kill(pid, signal.SIGKILL)
    assert not left, f"the test left processes behind: {commands}"
