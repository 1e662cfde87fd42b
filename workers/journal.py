"""A file in which a worker writes down each call of an env before it makes it, so that the calls outlast a crash.

That costs a write for each step, so only an env that has already crashed or hung its worker gets one.
"""

import contextlib
from pathlib import Path

import msgspec

from rollmq.schemas.wire.orders import MAX_TRACE_BYTES, LogSegment, Reset, Trace, joined

MAX_FILE_BYTES = 4 * MAX_TRACE_BYTES  # a line for each call takes far more than the calls joined

_lines = msgspec.json.Decoder(Trace)


class Journal:
    def __init__(self, prefix: str, slot: int) -> None:
        self._path, self._size = Path(f"{prefix}{slot}"), 0
        self._whole = False  # whether the file reaches back to a seeded reset
        self.discard()

    def add_reset(self, reset: Reset, flush_epoch: int) -> None:
        if reset.seeded:
            self.discard()
            self._whole = True
        self._add(Trace(flush_epoch, reset.step, LogSegment((reset,), (), ())))

    def add_step(self, step: int, actions: tuple[bytes, ...], flush_epoch: int) -> None:
        self._add(Trace(flush_epoch, step, LogSegment((), actions, ())))

    def _add(self, call: Trace) -> None:
        if not self._whole:
            return
        try:  # it is opened each time, as thousands of envs may have one
            with self._path.open("ab") as file:
                self._size += file.write(msgspec.json.encode(call) + b"\n")
        except OSError:
            self.discard()
        if self._size > MAX_FILE_BYTES:
            self.discard()

    def discard(self) -> None:
        self._whole, self._size = False, 0
        with contextlib.suppress(OSError):
            self._path.unlink()


def take_journals(prefix: str, slot: int | None) -> Trace | None:
    """Removes a dead worker's journals, and returns the calls in that of this slot."""
    calls = []
    for path in Path(prefix).parent.glob(f"{Path(prefix).name}*"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            if path == Path(f"{prefix}{slot}"):
                calls = _lines.decode_lines(path.read_bytes())
        with contextlib.suppress(OSError):
            path.unlink()
    if not calls:
        return None
    trace = Trace(calls[-1].flush_epoch, calls[-1].step, joined([call.log for call in calls]))
    return trace if len(msgspec.json.encode(trace)) <= MAX_TRACE_BYTES else None
