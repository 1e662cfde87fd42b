"""The finished steps of external simulators, which wait for the learner's credit. Each client has its own queue."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from rollmq.schemas.rows import PolicyLayouts
from rollmq.workers.gateway.client_state import MAX_KEPT_EVENTS, ClientState, Settled, Tally
from rollmq.workers.gateway.transition import Transition

MAX_BYTES = 64 << 20
CUT_BYTES = 8 << 20
_OVERHEAD = 1000  # of a transition's Python objects


class Share(NamedTuple):
    """One client's part of a data message."""

    client: ClientState
    transitions: list[Transition]
    tally: Tally
    versions: tuple[int, ...]  # of its steps that are still to come, and are not too old yet
    steps: int


class RowQueue:
    def __init__(self, layouts: Sequence[PolicyLayouts]) -> None:
        self._clients: dict[ClientState, None] = {}  # that have something to report; the one served longest ago first
        self.steps = 0
        step_bytes = _OVERHEAD + max(2 * one.obs.nbytes + one.action.nbytes for one in layouts)
        self._capacity = max(MAX_BYTES // step_bytes, 1)
        self.cut_rows = max(CUT_BYTES // step_bytes, 1)  # the most that one data message should hold

    @property
    def clients(self) -> int:
        return len(self._clients)

    def expect(self, client: ClientState, transition: Transition) -> None:
        """For a step that has got its action. It must later be added or dropped."""
        client.versions[transition.version] = client.versions.get(transition.version, 0) + 1
        self._clients[client] = None

    def add(self, client: ClientState, transition: Transition) -> None:
        """A full queue loses the oldest steps of the client that has the most."""
        client.queue.append(transition)
        client.queued_steps += (steps := transition.steps)
        self.steps += steps
        self._clients[client] = None
        if self.steps > self._capacity:
            while self.steps > self._capacity - self._capacity // 16:
                longest = max(self._clients, key=attrgetter("queued_steps"))
                self._drop_oldest(longest, max(min(self._capacity // 16, longest.queued_steps // 4), 1))

    def drop(self, client: ClientState, transition: Transition) -> None:
        self.settle(client, _dropped(client, transition))

    def settle(self, client: ClientState, settled: Settled, in_turn: bool = True) -> None:
        if not (settled.events or settled.loss):
            return
        self._clients[client] = None
        if in_turn and settled.events and client.queue:
            client.queue.append(settled)
            if len(client.queue) > MAX_KEPT_EVENTS:
                self._drop_oldest(client, 1)
        else:
            client.tally.add(settled)
            _bound_tally(client)

    def drop_all(self) -> None:
        for client in self._clients:
            self._drop_oldest(client, client.queued_steps)

    def _drop_oldest(self, client: ClientState, steps: int) -> None:
        for transition in self._pop(client, steps):
            client.tally.add(_dropped(client, transition))
        _bound_tally(client)

    def _pop(self, client: ClientState, steps: int) -> list[Transition]:
        """About so many steps. What makes no row goes to the tally once no row is before it."""
        queue, popped, count = client.queue, [], 0
        while queue and (count < steps or isinstance(queue[0], Settled)):
            if isinstance(item := queue.popleft(), Settled):
                client.tally.add(item)
            else:
                popped.append(item)
                count += item.steps
        client.queued_steps -= count
        self.steps -= count
        return popped

    def take(
        self, steps: int, most_each: int, oldest_version: int = 0, only: Collection[str] | None = None
    ) -> list[Share]:
        """About so many steps, in equal parts as far as the clients have them. Others than `only` send no steps."""
        shares, clients = [], sorted(self._clients, key=attrgetter("queued_steps"))
        wanted = [client for client in clients if only is None or client.name in only]
        taken: dict[ClientState, list[Transition]] = {}
        for index, client in enumerate(wanted):
            before = self.steps
            taken[client] = self._pop(client, min(-(-steps // (len(wanted) - index)), most_each))
            steps -= before - self.steps
        for client in clients:
            transitions, tally = taken.get(client, []), Tally()
            if client in taken:
                tally, client.tally = client.tally, tally
            for transition in transitions:
                _no_longer_expect(client, transition)
                tally.events += transition.events or ()
            fresh = {version for version in client.versions if version >= oldest_version}
            queued = (item.version for item in client.queue if isinstance(item, Transition))
            versions = tuple(sorted(fresh.intersection(queued) if client.paused else fresh))
            if transitions or tally.events or tally.losses or versions != client.reported_versions:
                shares.append(Share(client, transitions, tally, versions, sum(one.steps for one in transitions)))
                client.reported_versions = versions
            has_more = bool(fresh or client.queue or client.tally.events or client.tally.losses)
            if transitions or not has_more:
                del self._clients[client]
            if has_more:
                self._clients[client] = None
        return shares


def _dropped(client: ClientState, transition: Transition) -> Settled:
    if transition.void:
        return Settled(transition.events or ())
    if transition.action is not None:
        _no_longer_expect(client, transition)
    return Settled(transition.events or (), "dropped", transition.steps)


def _no_longer_expect(client: ClientState, transition: Transition) -> None:
    if (left := client.versions.get(transition.version, 0) - 1) > 0:
        client.versions[transition.version] = left
    else:
        client.versions.pop(transition.version, None)


def _bound_tally(client: ClientState) -> None:
    """It grows for as long as the learner takes nothing."""
    if client.kept and len(client.tally.events) > 2 * MAX_KEPT_EVENTS:
        client.tally.keep_only(client.kept)
