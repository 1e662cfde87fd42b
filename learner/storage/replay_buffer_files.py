"""A replay buffer on disk. Each checkpoint adds only the entries that are new, in files named by their range."""

import re
from pathlib import Path

from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.storage.checkpoint import Damaged, load_tensors, save_tensors
from rollmq.learner.storage.file_io import replace_file
from rollmq.schemas.errors import Error

SEGMENT_BYTES = 64 << 20


def _segments(folder: Path) -> list[tuple[int, int, Path]]:
    matches = ((re.fullmatch(r"(\d+)-(\d+)\.safetensors", path.name), path) for path in folder.glob("*"))
    return sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)


def save(folder: Path, buffer: ReplayBuffer) -> None:
    saved = max((stop for _, stop, _ in _segments(folder)), default=0)
    size = max(SEGMENT_BYTES // buffer.entry_bytes, 1)
    for start in range(max(saved, buffer.entries - buffer.capacity), buffer.entries, size):
        stop = min(start + size, buffer.entries)
        replace_file(folder / f"{start:012}-{stop:012}.safetensors", save_tensors(buffer.read(start, stop)))


def prune(folder: Path, oldest: int) -> None:
    for _, stop, path in _segments(folder):
        if stop <= oldest:
            path.unlink()


def load(folder: Path, buffer: ReplayBuffer) -> None:
    """Fills a buffer whose counts are the checkpoint's, and removes what was saved after that."""
    have, later = max(buffer.entries - buffer.capacity, 0), []
    for start, stop, path in _segments(folder):
        if stop > buffer.entries:
            later.append(path)
        elif start <= have < stop:
            try:
                buffer.write(
                    have, {name: values[have - start :] for name, values in load_tensors(path.read_bytes()).items()}
                )
            except Damaged as error:
                raise Error(f"{path} is damaged ({error}). Restore a copy, or start a new run.") from None
            have = stop
    if have < buffer.entries:
        raise Error(f"{folder} lacks the replay buffer's steps from {have:,} on. Restore them, or start a new run.")
    for path in later:
        path.unlink()
