"""What a gateway answers on one connection. No I/O: each request is a generator that yields what it waits for."""

import base64
import enum
import hmac
import logging
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rollmq.brokers.security.listeners import TOKEN, token
from rollmq.schemas.errors import Error, ProtocolError
from rollmq.schemas.spaces.spaces_file import write_spaces
from rollmq.schemas.wire import client_protocol
from rollmq.schemas.wire.client_protocol import (
    Act,
    Chunk,
    Events,
    GetPolicy,
    Hello,
    Replay,
    Result,
    Results,
    Rllink,
    frame,
    parse,
    parse_event,
)
from rollmq.workers.gateway.client_state import ClientState, Settled
from rollmq.workers.gateway.episode_tracker import PendingAction
from rollmq.workers.gateway.rllink import RllinkSession
from rollmq.workers.gateway.sessions import Sessions

log = logging.getLogger("rollmq")

MAX_HELLO_BYTES = 4096
MAX_PENDING = 256  # of one request's actions, in one run of the policy


class Wait(enum.IntEnum):
    TURN = 1  # nothing, but others may be served now
    ACTIONS = 2  # the policy's run on all that is pending
    CHANGE = 3  # news from the learner, or some time


class SessionOver(Exception):
    """The connection is closed without a word, so that its client connects again and replays."""


@dataclass
class Shared:
    """What all conversations share while the gateway has one learner."""

    sessions: Sessions
    paused: Callable[[int], bool]  # whether, with that many more rows, clients must wait for the learner
    pending: list[PendingAction] = field(default_factory=list)
    warned_of_token: bool = False


class Conversation:
    def __init__(self, shared: Shared, send: Callable[[bytes], None], host: str, rllink: bool, exposed: bool) -> None:
        """On an `exposed` connection, others on the network can read what is sent, and the user has not allowed it."""
        self._shared, self._tracker, self._send = shared, shared.sessions.tracker, send
        self._host, self._exposed = host, exposed
        self._rllink = RllinkSession(self._tracker, f"{host}/RLlink") if rllink else None
        self._client: ClientState | None = None
        self._nonce, self._closed = "", False
        self._request_bytes = client_protocol.frame_limit(self._tracker.spaces)
        self.greeted, self.max_bytes = rllink, self._request_bytes if rllink else MAX_HELLO_BYTES

    def close(self) -> None:
        self._closed = True
        if self._rllink:
            self._rllink.close()

    def answer(self, body: bytes) -> Iterator[Wait]:
        request, client = client_protocol.parse_request(body), self._client
        if isinstance(request, Hello):
            self._send(frame(self._greet(request)))
        elif isinstance(request, Rllink):
            if not self._rllink:
                raise ProtocolError("this port does not speak RLlink. Connect to the one that --rllink opens")
            yield from self._answer_rllink(self._rllink, request)
        elif not client:
            raise ProtocolError("the first message must be HELLO")
        elif isinstance(request, Events):
            yield from self._answer_once(client, request)
        elif isinstance(request, GetPolicy):
            self._send(frame(self._policy()))
        else:
            yield from self._replay(client, request)

    def _greet(self, hello: Hello) -> dict[str, Any]:
        if hello.protocol not in client_protocol.PROTOCOLS:
            raise ProtocolError(
                f"the client speaks protocol {hello.protocol} and this gateway {client_protocol.PROTOCOL}"
            )
        if token() and not self._rllink:
            if hello.protocol > 1 and not (self._nonce and hello.proof):
                self._nonce = secrets.token_hex(16)
                return {"type": "CHALLENGE", "nonce": self._nonce}
            self._check_token(hello)
        sessions, tracker = self._shared.sessions, self._tracker
        self._client = sessions.open(hello, self._host)
        # A replayed event may be as large as any, and has its `keep` beside it.
        self.greeted, self.max_bytes = True, self._request_bytes * (2 if self._client.kept else 1)
        return {
            "type": "WELCOME",
            **({"session": self._client.session} if self._client.kept else {"gateway": sessions.name}),
            "spaces": write_spaces(tracker.spaces),
            "agent_policies": tracker.spec.agent_policies,
            "episode_timeout": tracker.spec.episode_timeout,
            "max_bytes": self._request_bytes,
        }

    def _check_token(self, hello: Hello) -> None:
        given, wanted = hello.token, token()
        if hello.protocol > 1:
            given, wanted = hello.proof, client_protocol.proof(token(), self._nonce)
        if not hmac.compare_digest(given.encode(), wanted.encode(errors="surrogateescape")):
            raise ProtocolError(f"the token is wrong or missing. Give the client the gateway's {TOKEN}")
        if hello.protocol == 1 and self._exposed and not self._shared.warned_of_token:
            self._shared.warned_of_token = True  # a refusal would come too late to keep the secret
            log.warning(
                "The client at %s speaks protocol 1, and has sent the token over the network unencrypted. "
                "Upgrade that client and change the token, or pass --insecure",
                self._host,
            )

    def _policy(self) -> dict[str, Any]:
        tracker = self._tracker
        graphs = [[base64.b64encode(c.network.data).decode() for c in each if c.network] for each in tracker.runners]
        policies = dict(zip(tracker.spec.policies.names, graphs, strict=True))
        return {"type": "POLICY", "version": tracker.order.version, "policies": policies}

    def _answer_once(self, client: ClientState, request: Events) -> Iterator[Wait]:
        """A request that is sent again, on any connection, gets the answer of its first copy."""
        if client.replaced:
            raise SessionOver
        if request.number == client.last_request:
            while client.at_work and not self._closed:
                yield Wait.CHANGE
            if client.last_answer or self._closed:
                self._send(client.last_answer)
                return
            if client.kept:
                self._tracker.abandon_session(client)
                raise SessionOver
        elif request.number < client.last_request or client.at_work:
            raise ProtocolError(f"request {request.number} is out of turn: the last was {client.last_request}")
        if client.kept and request.first is None:
            raise ProtocolError("EVENTS needs `first`, the number of its first event")
        client.last_request, client.at_work, answer = request.number, True, b""
        try:
            results: list[Result] = []
            yield from self._enter(client, request, results)
            order, forget = self._tracker.order, client.kept.take_released() if client.kept else []
            unacknowledged = client.queued_steps + client.sent_steps
            answer = frame(Results(order.version, order.flush_epoch, results, forget, unacknowledged))
        finally:
            client.at_work = False
            self._shared.sessions.remember(client, answer)
        self._send(answer)

    def _enter(self, client: ClientState, request: Events, results: list[Result]) -> Iterator[Wait]:
        tracker, shared, trains = self._tracker, self._shared, False
        may_pause = tracker.spec.pause or tracker.spec.pace_clients
        pending: list[PendingAction] = []
        first = request.first if client.kept else None
        for index, raw in enumerate(request.events):
            if index & 7 == 7:
                yield Wait.TURN
                if client.replaced:
                    raise SessionOver
            try:
                event = parse_event(raw)
                number = None if first is None else first + index
                results.append(tracker.enter(client, event, pending, number, len(raw)))
                if may_pause and not trains and isinstance(event, Act):
                    trains = tracker.find((client, event.episode)).training
            except Error as error:
                results.append(Result(error=str(error)))
        while trains and shared.paused(0):
            client.paused = True
            yield Wait.CHANGE
        client.paused = False
        for start in range(0, len(pending), MAX_PENDING):
            if client.replaced:
                raise SessionOver
            shared.pending += pending[start : start + MAX_PENDING]
            yield Wait.ACTIONS

    def _replay(self, client: ClientState, request: Replay) -> Iterator[Wait]:
        if not client.kept or client.last_request >= 0:
            raise ProtocolError("REPLAY must come before the first EVENTS of a new session, in protocol 2")
        for kept in request.events:
            if client.replaced:
                raise SessionOver
            event = parse_event(kept.event)
            try:
                self._tracker.replay(client, event, kept.keep, kept.number, len(kept.event))
            except Error as error:  # a limit, or a client that has changed what it kept
                log.debug("Refused event %d of a replay: %s", kept.number, error)
                client.kept.add(kept.number, len(kept.event))
                lost_row = isinstance(event, Act)
                self._tracker.row_queue.settle(client, Settled([kept.number], "dropped" if lost_row else None))
            yield Wait.TURN
        self._send(frame({"type": "REPLAYED"}))

    def _answer_rllink(self, link: RllinkSession, request: Rllink) -> Iterator[Wait]:
        if request.type in ("PING", "GET_CONFIG"):
            self._send(frame({"type": "PONG"} if request.type == "PING" else link.config()))
            return
        if self._tracker.order.tasks:
            raise ProtocolError("the run has tasks, and RLlink has no message for them. Use rollmq.Client")
        checked = []
        for raw in request.episodes if request.type != "GET_STATE" else ():
            if steps := link.check(parse(raw, Chunk)):
                checked.append(steps)
            yield Wait.TURN
        owed = request.type != "EPISODES"
        if owed and not self._shared.paused(sum(len(steps.logps) for steps in checked)):
            self._send(frame(link.state()))  # the client samples on while its steps are entered
            owed = False
        for steps in checked:
            for _ in link.enter(steps):
                yield Wait.TURN
        while self._shared.paused(0):
            yield Wait.CHANGE
        if owed:
            self._send(frame(link.state()))
