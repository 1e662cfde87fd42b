"""Writing a file so that a kill or a full disk leaves the old one or the new one."""

import os
from pathlib import Path


def replace_file(target: Path, data: bytes | memoryview, backup: Path | None = None, mode: int = 0o666) -> None:
    partial = target.with_name(f".{target.name}.partial")  # hidden, so that Parquet readers skip it
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if backup and target.exists():
            target.replace(backup)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
