"""The temporary folder into which an env unzips its FMU. One that a killed process leaves is removed by the next."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rollmq.brokers.system import locked_folder

PREFIX = "rollmq-fmu-"


@contextlib.contextmanager
def own_folder() -> Iterator[Path]:
    """It is locked while in use, and the system lifts the lock when its process dies."""
    new = Path(tempfile.mkdtemp(prefix="rollmq-new-"))
    _remove_abandoned(new.parent, new.stat().st_uid)
    with locked_folder(new):
        folder = new.rename(new.with_name(new.name.replace("rollmq-new-", PREFIX)))  # only now may others find it
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path, owner: int) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == owner:
                with locked_folder(folder):
                    shutil.rmtree(folder)
