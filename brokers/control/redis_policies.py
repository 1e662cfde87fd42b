"""How policies lie in Redis: a small one whole, and a large one in chunks, so that no command takes long. No I/O."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from rollmq.brokers.control.redis_keys import Keys

CHUNK_BYTES = 1 << 20
_IN_CHUNKS = b"chunks of bytes: "  # and their number, in place of the graph


class Write(NamedTuple):
    key: str
    verb: str  # post, set, keep, drop, or the number of a chunk, from 1
    value: bytes | memoryview = b""


class StoredPolicies:
    """What the learner takes Redis to hold."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._complete: set[str] = set()
        self._newly_complete: set[str] = set()  # by the last writes
        self._chunks: dict[str, int] = {}  # how many have been written
        self.losses = 0  # how often Redis was found to have lost some

    @property
    def chunks_written(self) -> Mapping[str, int]:
        return self._chunks

    def next_chunks(self, policies: Mapping[str, bytes]) -> Iterator[Write]:
        """Each counts as written, unless `failed` or `lost` is called."""
        for name, graph in policies.items():
            while len(graph) > CHUNK_BYTES and name not in self._complete and not self._has_all_chunks(name, graph):
                number = self._chunks[name] = self._chunks.get(name, 0) + 1
                chunk = memoryview(graph)[(number - 1) * CHUNK_BYTES :][:CHUNK_BYTES]
                yield Write(self._keys.key("chunks", name), str(number), chunk)

    def _has_all_chunks(self, name: str, graph: bytes) -> bool:
        return self._chunks.get(name, 0) * CHUNK_BYTES >= len(graph)

    def writes(self, policies: Mapping[str, bytes], whole: bool) -> list[Write]:
        """Those after which Redis holds no other policies, and of these all but any whose chunks are on their way."""
        key, writes = self._keys.key, []
        for name in [name for name in self._chunks if whole or name not in policies]:
            del self._chunks[name]
            self._complete.discard(name)
            writes += [Write(key("chunks", name), "drop"), Write(key("policy", name), "drop")]
        writes += [Write(key("policy", name), "drop") for name in self._complete - policies.keys()]
        writes += [Write(key("chunks", name), "keep") for name in self._chunks]
        self._complete &= policies.keys()
        self._newly_complete = set()
        for name, graph in policies.items():
            if name in self._complete:
                writes.append(Write(key("policy", name), "keep"))
            elif whole or len(graph) <= CHUNK_BYTES or self._has_all_chunks(name, graph):
                value = b"%s%d" % (_IN_CHUNKS, len(graph)) if name in self._chunks else graph
                writes.append(Write(key("policy", name), "set", value))
                self._newly_complete.add(name)
        self._complete |= self._newly_complete
        return writes

    def failed(self) -> None:
        """The last writes may not have been made, and a replica that takes over may lack the last few chunks."""
        self._complete -= self._newly_complete
        self._chunks = {name: count for name, count in self._chunks.items() if name in self._complete}

    def lost(self, keys: Iterable[bytes]) -> None:
        """Redis was emptied, or evicts keys."""
        if missing := {key.decode() for key in keys}:
            self.losses += 1
            for name in {*self._complete, *self._chunks}:
                if missing & {self._keys.key("policy", name), self._keys.key("chunks", name)}:
                    self._complete.discard(name)
                    self._chunks.pop(name, None)


def read_policy(stored: bytes | None, chunks_after: Callable[[int], list[bytes]]) -> bytes | None:
    """From the value of its key. None if Redis does not have all of it now."""
    if not (stored and stored.startswith(_IN_CHUNKS)):
        return stored
    size, chunks = stored.removeprefix(_IN_CHUNKS), list[bytes]()
    while more := chunks_after(len(chunks)):
        chunks += more
    return b"".join(chunks) if b"%d" % sum(map(len, chunks)) == size else None
