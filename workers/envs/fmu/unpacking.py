"""The temporary folder into which an env unzips its FMU. One that a killed process leaves is removed by the next."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "rollmq-fmu-"


@contextlib.contextmanager
def own_folder() -> Iterator[Path]:
    """It is locked while in use, and the system lifts the lock when its process dies."""
    new = Path(tempfile.mkdtemp(prefix="rollmq-new-"))
    _remove_abandoned(new.parent)
    with _locked(new):
        folder = new.rename(new.with_name(new.name.replace("rollmq-new-", PREFIX)))  # only now may others find it
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with _locked(folder):
                    shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)
