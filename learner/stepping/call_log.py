"""One env's replay log: its calls by episode, within a limit, and the ways in which they can restore it. No I/O."""

import heapq
import itertools
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import msgpack

from rollmq.learner.collection.order_tracker import MAX_LOG_STEPS
from rollmq.learner.stepping.large_arguments import LargeArgument, LargeArguments
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.step_messages import Entry, Episode, Outcome, Replay

CHECKED_STEPS = 1000  # a replay repeats at least so many, so that state which `np_random` does not hold can show
MAX_LASTING_CALLS, MAX_LASTING_BYTES = 1000, 256 << 10  # of one method or attribute
_EPISODE_BYTES = 400  # what Python takes for one

_encoder, _entries = msgpack.Encoder(), msgpack.Decoder(list[Entry])


class Lasting(NamedTuple):
    """A call whose effect may outlive its episode."""

    number: int
    name: str
    entry: Entry
    sets: bool = False  # it only sets an attribute
    for_effect: bool = False  # it called a method that returned nothing
    large: LargeArgument | None = None  # what its entry names by a hash

    @property
    def size(self) -> int:
        """Toward the limit of its name. A large argument lowers no count of calls that a restore would miss."""
        return len(self.large.data if self.large and not self.for_effect else self.entry.argument)


def _large_of(calls: Iterable[Lasting]) -> dict[bytes, bytes]:
    return {call.large.digest: call.large.data for call in calls if call.large}


class _Prelude:
    """The lasting calls of episodes that are not repeated. Of those that come all the time, it keeps the last."""

    def __init__(self) -> None:
        self._calls: dict[str, deque[Lasting]] = {}
        self._sizes: dict[str, int] = {}
        self.thinned: set[str] = set()  # the methods of which calls were dropped that had surely changed the env

    def add(self, call: Lasting) -> None:
        calls = self._calls.setdefault(call.name, deque())
        calls.append(call)
        size = self._sizes.get(call.name, 0) + call.size
        while len(calls) > MAX_LASTING_CALLS or (size > MAX_LASTING_BYTES and len(calls) > 1):
            dropped = calls.popleft()
            size -= dropped.size
            if dropped.for_effect:
                self.thinned.add(call.name)
        self._sizes[call.name] = size

    def __iter__(self) -> Iterator[Lasting]:
        return heapq.merge(*self._calls.values())


@dataclass
class _Episode:
    first_step: int
    anchored: bool  # it begins with the env's building or with a seed, so nothing random is carried into it
    data: bytearray = field(default_factory=bytearray)  # encoded entries, which take a fraction of the objects' room
    count: int = 0
    size: int = _EPISODE_BYTES
    checksum: int = 0
    numbers: bytes = b""
    lasting: list[Lasting] = field(default_factory=list)

    def decoded(self) -> Episode:
        array_header = b"\xdd" + self.count.to_bytes(4)
        return Episode(_entries.decode(array_header + self.data), self.checksum, self.numbers)


class Plan(NamedTuple):
    replay: Replay
    thinned: set[str]
    anchored: bool


class CallLog:
    def __init__(self, max_bytes: int, large: LargeArguments) -> None:
        self._max_bytes, self._large = max_bytes, large
        self.passed_limit: Literal["", "steps", "bytes"] = ""  # within one episode, at some time
        self.steps = 0
        self.last: Outcome | None = None
        self.lost = ""  # why the running episode cannot be repeated
        self._prelude = _Prelude()
        self._episodes = deque([_Episode(0, anchored=True)])  # the first has the calls before any reset
        self._size, self._complete = _EPISODE_BYTES, True
        self._numbers = itertools.count()
        self._origin = 0  # a hash of the first reset

    @property
    def empty(self) -> bool:
        return self._complete and len(self._episodes) == 1 and not self._episodes[0].count

    def add_reset(self, argument: bytes, outcome: Outcome) -> None:
        seed, options = plain_values.decode(argument)
        entry, first = Entry("reset", argument, outcome.generator), self.last is None
        size, checksum, numbers = _EPISODE_BYTES + len(outcome.numbers), outcome.checksum, outcome.numbers
        self._episodes.append(_Episode(self.steps, seed is not None, size=size, checksum=checksum, numbers=numbers))
        self._size, self.last, self.lost = self._size + size, outcome, ""
        if first:
            self._origin = zlib.crc32(argument + outcome.generator)
        if first or options:
            self._add_lasting(Lasting(next(self._numbers), "" if first else "reset", entry))
        else:
            self._add(entry, None)
        self._trim()

    def add_step(self, argument: bytes, outcome: Outcome) -> None:
        self.steps, self.last = self.steps + 1, outcome
        if self._episodes:
            self._episodes[-1].checksum = outcome.checksum
        self._add(Entry("step", argument), None)

    def add_access(self, argument: bytes, name: str, sets: bool, returned: bool) -> None:
        self._add_lasting(Lasting(next(self._numbers), name, Entry("access", argument), sets, not (sets or returned)))

    def _add_lasting(self, call: Lasting) -> None:
        entry, large = self._large.shortened(call.entry)
        self._add(entry, call._replace(entry=entry, large=large))

    def _add(self, entry: Entry, lasting: Lasting | None) -> None:
        if not self._episodes:
            if lasting:
                self._prelude.add(lasting)
            return
        episode, data = self._episodes[-1], _encoder.encode(entry)
        episode.data += data
        episode.count += 1
        size = 2 * len(data) + 200 if lasting else len(data)
        episode.size, self._size = episode.size + size, self._size + size
        if lasting:
            episode.lasting.append(lasting)
        while self._size > self._max_bytes or self.steps - self._episodes[0].first_step > MAX_LOG_STEPS:
            has_too_many_bytes = self._size > self._max_bytes
            self._drop_oldest()
            if not self._episodes:
                self.passed_limit = "bytes" if has_too_many_bytes else "steps"
                self.lost = f"its episode's replay log passed {MAX_LOG_STEPS:,} steps or {self._max_bytes:,} bytes"
                return

    def _trim(self) -> None:
        """Without an anchor at its start, a long log restores no more than a short one."""
        episodes = self._episodes
        while len(episodes) > 2 and not episodes[0].anchored and self.steps - episodes[1].first_step >= CHECKED_STEPS:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        episode = self._episodes.popleft()
        self._size, self._complete = self._size - episode.size, False
        for call in episode.lasting:
            self._prelude.add(call)

    def forget_episodes(self, reason: str) -> None:
        while self._episodes:
            self._drop_oldest()
        self.lost = reason

    def plans(self) -> Iterator[Plan]:
        """From the cheapest on: the last episodes, all since the last seed, and all that the log has."""
        episodes = list(self._episodes)
        earlier = range(len(episodes) - 2, -1, -1)  # a whole episode at least
        recent = next((at for at in earlier if self.steps - episodes[at].first_step >= CHECKED_STEPS), 0)
        seeded = max((at for at, episode in enumerate(episodes) if episode.anchored), default=0)
        for start in dict.fromkeys((recent, seeded, 0)) if episodes else ():
            prelude = _Prelude()
            for call in itertools.chain(self._prelude, *(episode.lasting for episode in episodes[:start])):
                prelude.add(call)
            repeated = [episode.decoded() for episode in episodes[start:]]
            large = _large_of(itertools.chain(prelude, *(episode.lasting for episode in episodes[start:])))
            skips_steps = episodes[start].first_step > 0
            replay = Replay(self.steps, [call.entry for call in prelude], repeated, skips_steps, large)
            yield Plan(replay, prelude.thinned | self._prelude.thinned, episodes[start].anchored)

    def fresh_start(self, only_attributes: bool) -> Replay:
        """For an env whose episodes are forgotten. It is reset, so that it can answer calls."""
        calls = [call for call in self._prelude if call.sets or not only_attributes]
        entries = [call.entry for call in calls]
        if self.last:
            entries.append(Entry("reset", plain_values.encode((self.new_seed, None))))
        return Replay(self.steps, entries, [], skips_steps=False, large=_large_of(calls))

    @property
    def new_seed(self) -> int:
        """One that differs from env to env and from step to step, so that a fresh start repeats no episode."""
        return zlib.crc32(self.steps.to_bytes(8), self._origin) >> 1

    @property
    def anchored(self) -> bool:
        """Whether it reaches back to a seed or to the env's building. Another thread may ask."""
        try:
            return self._episodes[0].anchored
        except IndexError:
            return False

    @property
    def replayed_steps(self) -> int:
        """About how many the cheapest plan has. Another thread may ask."""
        try:
            return min(self.steps, self.steps - self._episodes[-1].first_step + CHECKED_STEPS)
        except IndexError:
            return 0
