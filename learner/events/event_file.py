"""events.jsonl: a line with the format's number, and then a line for each event."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rollmq.learner.events.event import Event, kept
from rollmq.learner.storage.file_io import read_bytes, replace_file
from rollmq.schemas.errors import check_format
from rollmq.schemas.run_file_names import EVENTS

FORMAT = 1
MAX_APPENDED = 1000  # lines, after which the file is written anew with the events that are kept
MAX_BYTES = 256 << 20
_UNREADABLE = msgspec.DecodeError, UnicodeError, RecursionError


class _Header(msgspec.Struct):
    format: int


def read_events(folder: Path) -> list[Event]:
    """Oldest first. A notice stands for each damaged line, but for a last one that may still be being written."""
    if not (folder / EVENTS).exists():
        return []
    lines = read_bytes(folder / EVENTS, MAX_BYTES).split(b"\n")
    with contextlib.suppress(*_UNREADABLE):
        check_format(folder / EVENTS, msgspec.json.decode(lines[0], type=_Header).format, FORMAT)
    events: list[Event] = []
    for number, line in enumerate(lines, 1):
        try:
            events.append(msgspec.json.decode(line, type=Event))
        except _UNREADABLE:
            if line.strip() and 1 < number < len(lines):
                before = events[-1] if events else Event("", "", time=(folder / EVENTS).stat().st_mtime)
                text = f"An event is missing here, because a line of {EVENTS} was damaged."
                events.append(Event("notice", text, warning=True, time=before.time, steps=before.steps))
    return kept(events)


class EventFile:
    def __init__(self, folder: Path) -> None:
        self._path, self._events = folder / EVENTS, read_events(folder)
        self._room = 0  # for lines at the file's end. A kill or a failed write may have torn its last one

    def add(self, events: Sequence[Event]) -> None:
        """After an OSError, the next call writes these events too."""
        self._events += events
        room, self._room = self._room - len(events), 0
        if room > 0 and self._path.exists():
            with self._path.open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(events))
        else:
            self._events, room = kept(self._events), MAX_APPENDED
            replace_file(self._path, msgspec.json.Encoder().encode_lines([_Header(FORMAT), *self._events]))
        self._room = room
