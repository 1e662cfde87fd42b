"""The large arguments of logged calls. Each is held once for all envs, and for as long as some log names it."""

import hashlib
import weakref
from dataclasses import dataclass

from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.step_messages import Entry
from rollmq.schemas.wire.stored_tasks import MAX_INLINE_BYTES

MAX_BYTES = 64 << 20  # beyond that, an argument counts toward its own env's log


@dataclass(frozen=True)
class LargeArgument:
    digest: bytes
    data: bytes


class LargeArguments:
    def __init__(self) -> None:
        self._held = weakref.WeakValueDictionary[bytes, LargeArgument]()

    def shortened(self, entry: Entry) -> tuple[Entry, LargeArgument | None]:
        """The entry with a hash in place of a large argument. `Replay.argument_of` takes that back."""
        if len(data := entry.argument) <= MAX_INLINE_BYTES:
            return entry, None
        if entry.kind == "reset":  # its seed differs from env to env
            seed, options = plain_values.decode(data)
            data = plain_values.encode(options)
        if not (large := self._held.get(digest := hashlib.sha256(data).digest())):
            if len(data) + sum(len(one.data) for one in self._held.values()) > MAX_BYTES:
                return entry, None
            large = self._held[digest] = LargeArgument(digest, data)
        argument = plain_values.encode((seed, digest)) if entry.kind == "reset" else digest
        return Entry(entry.kind, argument, entry.generator), large
