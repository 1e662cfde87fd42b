"""Outlives a parent that was killed, to end that parent's processes and remove its folder."""

import os
import shutil
import sys
import threading
import time

from rollmq.brokers.system import is_orphan, kill_process_tree, process_tree, terminate_leaders

GRACE_SECONDS = 5.0


def main(parent: int, tag: str, folder: str) -> None:
    pipe = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    pipe.start()
    # The pipe alone is not enough: a process that the parent forked keeps it open.
    while pipe.is_alive() and not is_orphan(parent):
        pipe.join(0.5)
    leaders = terminate_leaders(tag)
    deadline = time.monotonic() + GRACE_SECONDS
    while {process.pid for process in process_tree(tag)}.intersection(leaders) and time.monotonic() < deadline:
        time.sleep(0.1)
    kill_process_tree(tag, leaders)
    for _ in range(20):  # on Windows, a dying process may still have a file open in it
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            break
        time.sleep(0.1)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
