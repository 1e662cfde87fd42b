"""Each client's used and dropped steps, and the rule by which a full batch is held open for a slow client. No I/O."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rollmq.learner.collection.clients.repeats import SeenEvents
from rollmq.learner.events.event import Notices
from rollmq.schemas.wire.orders import ClientNote, Order

MAX_CLIENTS = 1 << 16
MAX_SHOWN = 100
MISSES_TO_WAIT = 2  # batches in a row that dropped a client's steps and used none
MISSES_TO_NAME = 4  # not in a row
NOTICE_SECONDS = 10.0

REASONS = {
    "slow": "they take longer than the policy's versions last. Raise --batch-steps or --max-lag, or pass "
    "--pace-clients with a --client-wait above the time of a step",
    "surplus": "they come faster than the learner takes them. Pass --pace-clients to slow the clients instead",
    "discarded": "their episodes expired, or went stale when the tasks changed, or the gateway's queue was full",
}


@dataclass(eq=False)
class Client:
    key: str
    name: str
    used_at: float  # when a batch last used one of its steps, or else when it came
    heard_at: float = 0.0
    seen: SeenEvents = field(default_factory=SeenEvents)
    versions: tuple[int, ...] = ()  # of its steps that are still to come
    used: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    misses_in_a_row: int = 0
    misses: int = 0
    waits_in_vain: int = 0  # in a row
    named: bool = False

    @property
    def reason(self) -> str:
        """Why most of its steps are dropped, if they are."""
        return REASONS[self.dropped.most_common(1)[0][0]] if self.dropped.total() > self.used else ""


@dataclass
class _Share:
    """Of the batch that is being filled."""

    used: int = 0
    stale: int = 0
    discarded: int = 0


class ClientTable:
    def __init__(self, wait_seconds: float = 0.0, paced: bool = False, notices: Notices | None = None) -> None:
        self._wait_seconds, self._paced, self._notices = wait_seconds, paced, [] if notices is None else notices
        self.now = 0.0
        self.awaited: tuple[str, ...] = ()  # the keys of those for which a full batch is held open
        self._clients: OrderedDict[str, Client] = OrderedDict()  # the one longest silent first
        self._shares: dict[Client, _Share] = {}
        self._held_since: float | None = None
        self._next_hold_at = self._next_notice_at = 0.0
        self._turn_ends_with = -1  # a version
        self._to_name: list[Client] = []

    def hear(self, note: ClientNote) -> Client:
        if not (client := self._clients.get(note.client)):
            client = self._clients[note.client] = Client(note.client, note.name, self.now)
            if len(self._clients) > MAX_CLIENTS:
                self._clients.popitem(last=False)
        self._clients.move_to_end(note.client)
        client.heard_at, client.versions = self.now, note.versions
        return client

    # Counting. A batch's counts stand only once the caller has taken it, since a rewind fills it again.

    def count(self, client: Client, used: int, stale: int, discarded: int) -> None:
        share = self._shares.setdefault(client, _Share())
        share.used, share.stale, share.discarded = share.used + used, share.stale + stale, share.discarded + discarded

    def withdraw_batch(self) -> None:
        self._shares, self.awaited, self._held_since = {}, (), None

    def settle_batch(self) -> None:
        for client, share in self._shares.items():
            client.used += share.used
            client.dropped += Counter({"surplus" if share.used else "slow": share.stale, "discarded": share.discarded})
            if share.used:
                client.used_at, client.misses_in_a_row, client.waits_in_vain = self.now, 0, 0
            elif share.stale or share.discarded:
                client.misses_in_a_row += bool(share.stale)
                client.misses += 1
                if client.misses >= MISSES_TO_NAME and client.reason and not client.named:
                    client.named = True
                    self._to_name.append(client)
        self.withdraw_batch()
        if self._to_name and self.now >= self._next_notice_at:
            self._name_clients()

    def _name_clients(self) -> None:
        for reason in dict.fromkeys(client.reason for client in self._to_name if client.reason):
            clients = [client for client in self._to_name if client.reason == reason]
            listed = ", ".join(f"{one.name!r} ({one.used} of {one.used + one.dropped.total()})" for one in clients[:16])
            more = f", and {len(clients) - 16} more clients" * (len(clients) > 16)
            self._notices.append(f"Few or none of the steps of client {listed}{more} are used, because {reason}")
        self._to_name, self._next_notice_at = [], self.now + NOTICE_SECONDS

    # Waiting.

    def hold(self, order: Order, has_queued: Callable[[str], bool], may_grow: bool) -> bool:
        """Whether a full batch stays open. It is the last that can use the steps of its oldest version."""
        version = order.version - order.max_lag
        deserving = [client for client in self._recent() if self._deserves_wait(client)] if may_grow else []
        due = [client for client in deserving if version in client.versions or has_queued(client.key)]
        if self._held_since is None:
            if due and self._is_their_turn(due, deserving):
                self._turn_ends_with = order.version  # steps that begin during this wait are waited for too
            elif not (self._paced or version <= self._turn_ends_with):
                due = []
            self._held_since = self.now if due else None
        elif not due or self.now - self._held_since >= self._wait_seconds:
            for client in due:
                client.waits_in_vain += 1
            # The learner then runs freely for as long as it has waited.
            waited = self.now - self._held_since
            self._next_hold_at = max(self._next_hold_at, self._held_since) + 2 * waited
            self._held_since, due = None, []
        self.awaited = tuple(client.key for client in due)
        return bool(due)

    def _recent(self) -> Iterator[Client]:
        horizon = self.now - 2 * self._wait_seconds
        return itertools.takewhile(lambda client: client.heard_at > horizon, reversed(self._clients.values()))

    def _deserves_wait(self, client: Client) -> bool:
        if self._paced and not client.waits_in_vain:
            return True
        share = self._shares.get(client) or _Share()
        needed = MISSES_TO_WAIT * 4**client.waits_in_vain
        return not share.used and client.misses_in_a_row + bool(share.stale) >= needed

    def _is_their_turn(self, due: list[Client], deserving: list[Client]) -> bool:
        """Or else the same few would get each wait."""
        longest, theirs = (self.now - min(client.used_at for client in group) for group in (deserving, due))
        return self.now >= self._next_hold_at and 2 * theirs >= longest

    # Showing.

    def awaited_names(self) -> list[str]:
        return [self._clients[key].name for key in self.awaited if key in self._clients]

    def status(self) -> dict[str, Any]:
        """Of the clients that were heard last."""
        shown: list[dict[str, Any]] = []
        for client in itertools.islice(reversed(self._clients.values()), MAX_SHOWN):
            share = self._shares.get(client) or _Share()
            shown.append(
                {
                    "name": client.name,
                    "used": client.used + share.used,
                    "dropped": client.dropped.total() + share.stale + share.discarded,
                    "silent_seconds": round(self.now - client.heard_at, 1),
                    "reason": client.reason,
                }
            )
        shown.sort(key=lambda client: client["name"])
        return {"clients": shown, "clients_omitted": len(self._clients) - len(shown)}
