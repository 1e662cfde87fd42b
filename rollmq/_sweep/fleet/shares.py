"""Deals a fleet's worker processes out among a sweep's lanes. It does no I/O."""

from rollmq.schemas.wire.sweep_messages import Offer, Shares


class Dealer:
    """A process stays in its lane unless another lane lacks one, because moving it restarts it."""

    def __init__(self, lanes: int, envs: int, timeout: float) -> None:
        """A lane needs room for `envs`. An offer counts until it has not been repeated for `timeout` seconds."""
        self._lanes, self._envs, self._timeout = range(lanes), envs, timeout
        self._offers: dict[str, Offer] = {}
        self._heard_at: dict[str, float] = {}
        self._counts: dict[str, list[int]] = {}

    def hear(self, offer: Offer, now: float) -> None:
        self._heard_at[offer.name] = now
        if offer.name in self._offers:
            return
        self._offers[offer.name], self._counts[offer.name] = offer, [0] * len(self._lanes)
        slots = [self._slots(lane) for lane in self._lanes]
        for _ in range(offer.procs):
            # One lane that can run is worth more than two that are each half served.
            lane = next((lane for lane in self._lanes if slots[lane] < self._envs), slots.index(min(slots)))
            self._counts[offer.name][lane] += 1
            slots[lane] += self._slots_of_a_process(offer.name)

    def expire(self, now: float) -> None:
        for name in [name for name, heard_at in self._heard_at.items() if now - heard_at > self._timeout]:
            del self._offers[name], self._heard_at[name], self._counts[name]
        for lane in self._lanes:
            while not self.is_served(lane) and (spare := self._spare_process(lane)):
                name, source = spare
                self._counts[name][source] -= 1
                self._counts[name][lane] += 1

    def is_served(self, lane: int) -> bool:
        return self._slots(lane) >= self._envs

    @property
    def shares(self) -> Shares:
        return Shares({name: tuple(counts) for name, counts in self._counts.items()})

    def _spare_process(self, taker: int) -> tuple[str, int] | None:
        """One that its lane can do without, or whose lane cannot run with it either."""
        for lane in sorted(self._lanes, key=self._slots, reverse=True):
            slots = self._slots(lane)
            for name, counts in self._counts.items():
                idle = lane > taker and slots < self._envs
                if counts[lane] and (idle or slots - self._slots_of_a_process(name) >= self._envs):
                    return name, lane
        return None

    def _slots(self, lane: int) -> int:
        return sum(counts[lane] * self._slots_of_a_process(name) for name, counts in self._counts.items())

    def _slots_of_a_process(self, name: str) -> int:
        return min(self._offers[name].max_slots or self._envs, self._envs)
