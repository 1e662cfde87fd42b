"""Large tasks, which are stored once and otherwise named by their hash."""

import hashlib
from typing import Any, NamedTuple

import msgspec

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.wire.orders import Task

MAX_INLINE_BYTES = 4 << 10  # of JSON


class Stored(NamedTuple):
    name: str
    data: bytes


def stored_form(value: Any) -> Stored | None:
    """Of a task or a list of them. None if it is small enough to be repeated wherever it is needed."""
    data = msgspec.json.encode(value)
    return Stored(_name_of(data), data) if len(data) > MAX_INLINE_BYTES else None


def decode_tasks(name: str, data: bytes) -> tuple[Task, ...]:
    if _name_of(data) != name:
        raise ProtocolError(f"the stored tasks {name:.80} do not have that hash")
    try:
        return msgspec.json.decode(data, type=tuple[Task, ...])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"the stored tasks {name} are malformed: {error}") from None


def _name_of(data: bytes) -> str:
    return f"sha256-{hashlib.sha256(data).hexdigest()[:32]}"
