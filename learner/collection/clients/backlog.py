"""The fragments of a stream that wait for a batch. Each client has a queue of its own, and all workers share one."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Backlog(Generic[T]):
    def __init__(self) -> None:
        self._queues: dict[str, deque[T]] = {}  # the one served longest ago first

    def __iter__(self) -> Iterator[T]:
        return (item for queue in self._queues.values() for item in queue)

    def of(self, source: str) -> Sequence[T]:
        return self._queues.get(source, ())

    def append(self, source: str, item: T) -> None:
        self._queues.setdefault(source, deque()).append(item)

    def pop(self, served: Mapping[str, int], only: Collection[str] | None = None) -> T | None:
        """The oldest of the source that has been served least."""
        sources = self._queues.keys() if only is None else [source for source in only if source in self._queues]
        if not sources:
            return None
        queue = self._queues.pop(source := min(sources, key=lambda source: served.get(source, 0)))
        item = queue.popleft()
        if queue:
            self._queues[source] = queue
        return item
