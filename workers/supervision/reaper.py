"""Outlives a parent that was killed, to end that parent's processes and remove its folder."""

import contextlib
import os
import select
import shutil
import signal
import sys
import time

import psutil

from rollmq.workers.supervision.process_tree import kill_process_tree, process_tree

GRACE_SECONDS = 5.0


def main(parent: int, tag: str, folder: str) -> None:
    # The pipe alone is not enough: a process that the parent forked keeps it open.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    leaders = []
    for process in process_tree(tag):
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == process.pid:
                leaders.append(process.pid)
                process.terminate()
                process.send_signal(signal.SIGCONT)
    deadline = time.monotonic() + GRACE_SECONDS
    while {process.pid for process in process_tree(tag)}.intersection(leaders) and time.monotonic() < deadline:
        time.sleep(0.1)
    kill_process_tree(tag, leaders)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
