"""Reading a file within a limit, and writing one so that a kill or a full disk leaves the old one or the new one."""

import os
from pathlib import Path

from rollmq.brokers.system import rename_over
from rollmq.schemas.errors import UsageError


def replace_file(target: Path, data: bytes | memoryview, backup: Path | None = None, private: bool = False) -> None:
    partial = target.with_name(f".{target.name}.partial")  # hidden, so that Parquet readers skip it
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if private:  # closed to other users from its first byte, whatever lay there
            partial.unlink(missing_ok=True)
            partial.touch(0o600, exist_ok=False)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if backup and target.exists():
            rename_over(target, backup)
        rename_over(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is over the limit of {limit:,} bytes.")
    return data
