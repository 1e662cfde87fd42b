"""Checks the file of --video before any env is built."""

import tempfile
from pathlib import Path

from rollmq._imports import import_late
from rollmq.schemas.errors import UsageError


def video_file(given: str) -> str:
    path = Path(given).expanduser().absolute()
    if path.suffix.lower() not in (".mp4", ".gif") or path.is_dir():
        raise UsageError(f"--video takes a file that ends in .mp4 or .gif, not {given}.")
    import_late("imageio_ffmpeg")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --video.") from None
    return str(path)
