"""Which clients a gateway still knows, and the last answer of each, for a request that is sent again. No I/O."""

import secrets
import weakref
from collections import OrderedDict

from rollmq.schemas.wire.client_protocol import Hello
from rollmq.workers.gateway.client_state import ClientState, KeptEvents
from rollmq.workers.gateway.episode_tracker import EpisodeTracker

MAX_REMEMBERED, MAX_REMEMBERED_BYTES = 4096, 64 << 20


class Sessions:
    def __init__(self, tracker: EpisodeTracker) -> None:
        self.tracker, self.name = tracker, secrets.token_hex(8)
        # A client is known for as long as it has a connection, an episode, a queued step or a remembered answer.
        self._clients: weakref.WeakValueDictionary[tuple[int, str], ClientState] = weakref.WeakValueDictionary()
        self._remembered: OrderedDict[ClientState, None] = OrderedDict()
        self._remembered_bytes = 0

    def open(self, hello: Hello, host: str) -> ClientState:
        """The client's session if it is the one that it names, and otherwise a new one."""
        old = self._clients.get(key := (hello.protocol, hello.client))
        if old and not old.replaced and (hello.protocol == 1 or old.session == hello.session):
            return old
        if old:
            self.tracker.abandon_session(old)
        client = self._clients[key] = ClientState(hello.client, hello.name or f"{host}/{hello.client[:6]}")
        if hello.protocol > 1:
            client.kept, client.first_own_event = KeptEvents(), self._first_own_event(hello)
            client.session = f"{self.tracker.learner}.{client.first_own_event}.{secrets.token_hex(8)}"
        return client

    def _first_own_event(self, hello: Hello) -> int:
        """A session's name carries it from one gateway of a learner to the next."""
        match hello.session.split("."):
            case [self.tracker.learner, number, _] if number.isdecimal():
                return int(number)
        return hello.sent

    def remember(self, client: ClientState, answer: bytes) -> None:
        self._remembered_bytes += len(answer) - len(client.last_answer)
        client.last_answer, self._remembered[client] = answer, None
        self._remembered.move_to_end(client)
        while len(self._remembered) > MAX_REMEMBERED or self._remembered_bytes > MAX_REMEMBERED_BYTES:
            oldest, _ = self._remembered.popitem(last=False)
            self._remembered_bytes -= len(oldest.last_answer)
            oldest.last_answer = b""
