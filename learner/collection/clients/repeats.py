"""Takes out of a gateway's fragment what the learner has had before, through another gateway or an earlier session."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.rows import Rows
from rollmq.schemas.wire.orders import Fragment

MAX_BOUNDS = 1 << 19  # a gap is a step under way, of which a gateway allows fewer, or an event that was refused


class SeenEvents:
    """The numbers of one client's events that have arrived, as ranges."""

    def __init__(self) -> None:
        self._bounds: list[int] = []  # each range's start and stop, in rising order

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            first, last = bisect_left(self._bounds, start), bisect_right(self._bounds, stop)
            self._bounds[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)
            if len(self._bounds) > MAX_BOUNDS:
                del self._bounds[1 : 1 + MAX_BOUNDS // 16 * 2]  # which closes the oldest gaps

    def among(self, numbers: Sequence[int]) -> list[int]:
        """The places of those that have arrived."""
        bounds = self._bounds
        if not (bounds and numbers) or min(numbers) >= bounds[-1]:
            return []
        return [place for place, number in enumerate(numbers) if bisect_right(bounds, number) % 2]


def without_repeats(
    fragment: Fragment, seen: SeenEvents, rows: Sequence[Rows], starts: Sequence[int]
) -> tuple[Fragment, list[Rows] | None]:
    """The fragment with new counts and, if it had any row twice, its other rows. `seen` gains its events."""
    note, total, others = fragment.client, sum(fragment.rows), None
    assert note
    if len(note.rows) not in (0, total):
        raise ProtocolError("a gateway's fragment does not have an event for each row")
    if repeated := seen.among(note.rows):
        is_new = np.ones(total, np.bool_)
        is_new[repeated] = False
        by_policy = zip(rows, starts, np.split(is_new, np.cumsum(fragment.rows)[:-1]), strict=True)
        others = [own.take(start + np.flatnonzero(new)) for own, start, new in by_policy]
        fragment = replace(fragment, start=fragment.start + len(repeated), rows=tuple(map(len, others)))
    counts = {
        name: max(getattr(fragment, name) - len(seen.among(getattr(note, name))), 0)
        for name in ("dropped", "late_rewards", "expired")
        if getattr(note, name)
    }
    for start, stop in note.events:
        seen.add(start, stop)
    return replace(fragment, client=None, **counts), others
