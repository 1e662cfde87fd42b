"""The replay logs of a recording, from which any of its episodes can be repeated.

Rows alone would not do. They lack which resets were seeded, an opponent's actions, and what a stream has dropped.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from rollmq.learner.storage.file_io import read_bytes, replace_file
from rollmq.schemas.errors import Error, UsageError, check_format
from rollmq.schemas.wire.orders import Fragment, LogSegment, Task, Whole, joined

FORMAT = 1
FOLDER = "_replay"  # Parquet's readers skip a name that begins like this
MAX_FILE_BYTES = 1 << 31


class Part(Struct, frozen=True, array_like=True):
    """Consecutive calls of one instance."""

    slot: Whole
    start: Whole
    stop: Whole
    episodes: tuple[int, ...]  # for each sub-env, the last that has begun by then
    log: LogSegment
    tasks: int  # which of the file's lists its resets' indices refer to

    @property
    def is_seeded(self) -> bool:
        return self.log.is_seeded and self.log.resets[0].step == self.start


class _File(Struct, frozen=True):
    format: int
    parts: list[Part]
    tasks: list[tuple[Task, ...]]


def path_for(rows_file: Path) -> Path:
    """`rows_file` is as it would be named in a recording of one policy."""
    return rows_file.parent / FOLDER / f"{rows_file.stem}.msgpack"


def files(folder: Path) -> list[Path]:
    return sorted(path for path in (folder / FOLDER).glob("*.msgpack") if re.fullmatch(r"\d+-\d+", path.stem))


def write(rows_file: Path, batches: Sequence[tuple[Sequence[Fragment], tuple[Task, ...]]]) -> None:
    """Takes the fragments and the tasks of each batch."""
    parts, lists = list[Part](), list[tuple[Task, ...]]()
    for fragments, tasks in batches:
        if not lists or lists[-1] != tasks:
            lists.append(tasks)
        for fragment in sorted(fragments, key=lambda one: (one.slot, one.start)):
            parts += _parts_of(fragment, len(lists) - 1)
    if parts:
        replace_file(path_for(rows_file), msgspec.msgpack.encode(_File(FORMAT, parts, lists)))


def _parts_of(fragment: Fragment, tasks: int) -> Iterator[Part]:
    """Those of an older worker lack the calls before a seeded reset, which then shows as a gap."""
    segment, end, start = fragment.log_segment, fragment.end, max(fragment.start, fragment.end.seeded_at)
    if fragment.earlier and segment.resets:
        before = tuple(episode - 1 for episode in segment.resets[0].episodes)
        yield Part(fragment.slot, fragment.start, start, before, fragment.earlier, tasks)
    yield Part(fragment.slot, start, end.step, end.episodes, LogSegment(segment.resets, segment.actions, ()), tasks)


@dataclass(frozen=True)
class FoundEpisode:
    log: LogSegment  # from a seeded reset, at least to the episode's end
    last_step: int
    tasks: tuple[Task, ...]
    files: list[str]  # the names of those that may have its rows


def find_episode(folder: Path, slot: int, sub_env: int, episode: int) -> FoundEpisode:
    """`slot` is the first of its instance."""
    chain: list[Part] = []  # from the last seeded reset
    tasks: tuple[Task, ...] = ()
    names: dict[str, None] = {}
    last = -1
    for name, part, own_tasks in _parts_in(folder, slot):
        if len(part.episodes) <= sub_env or (part.is_seeded and len(part.log.resets[0].episodes) <= sub_env):
            raise Error(f"The replay logs in {folder} are not those of this run's settings.")
        follows = bool(chain) and chain[-1].stop == part.start
        if part.is_seeded and part.log.resets[0].episodes[sub_env] <= episode:
            chain, tasks, names = [part], own_tasks, {}  # after a restart, a number may be used again
        elif follows and not part.is_seeded:
            chain.append(part)
        elif last >= episode:
            break
        else:
            chain = []
        last = part.episodes[sub_env]
        if last >= episode:
            names[name] = None
        if last > episode:
            break
    where = f"slot {slot + sub_env}"
    if episode > last or episode < 0:
        raise UsageError(
            f"The recording has {f'the episodes up to {last:,}' if last >= 0 else 'no episode'} of {where}."
        )
    if not chain:
        raise UsageError(
            f"The recording lacks the steps that lead to episode {episode:,} of {where}. It was given up, or they were "
            "made without --record, within an update, or by a worker with an older rollmq. Choose another episode."
        )
    return FoundEpisode(joined([part.log for part in chain]), chain[-1].stop, tasks, list(names))


def _parts_in(folder: Path, slot: int) -> Iterator[tuple[str, Part, tuple[Task, ...]]]:
    if not (paths := files(folder)):
        cause = "was made by an older rollmq, which kept no replay logs" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {cause}. Train with --record.")
    for path in paths:
        try:
            data = read_bytes(path, MAX_FILE_BYTES)
            check_format(path, msgspec.msgpack.decode(data, type=_Version).format, FORMAT)
            file = msgspec.msgpack.decode(data, type=_File)
            own = [(part, file.tasks[part.tasks]) for part in file.parts if part.slot == slot]
        except (msgspec.DecodeError, IndexError, UnicodeError) as error:
            raise Error(f"{path} is damaged: {error}") from None
        yield from ((f"{path.stem}.parquet", part, tasks) for part, tasks in own)


class _Version(Struct):
    format: int
