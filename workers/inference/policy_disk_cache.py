"""Policies that one worker has fetched, kept for the others of its machine, so that each crosses the network once."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path

from rollmq.brokers.system import try_lock

WAIT_SECONDS = 5.0  # for a neighbour that is fetching; it may be frozen


def fetch(folder: Path, name: str, source: Callable[[str], bytes | None]) -> bytes | None:
    path, graph = folder / _file(name), None
    with contextlib.suppress(OSError), path.with_suffix(".lock").open("a") as lock:
        deadline = time.monotonic() + WAIT_SECONDS
        while not try_lock(lock) and time.monotonic() < deadline:
            time.sleep(0.001)
        if path.exists():
            return path.read_bytes()
        if (graph := source(name)) is None:
            return None
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(graph)
        draft.replace(path)
    return graph or source(name)  # a full disk costs only the saving


def prune(folder: Path, wanted: Collection[str]) -> None:
    """Files that are new may be for a run state that this worker has not seen yet."""
    kept = set(map(_file, wanted))
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if path.stem not in kept and time.time() - path.stat().st_mtime > 2:
                path.unlink()


def _file(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]  # the name came over the network
