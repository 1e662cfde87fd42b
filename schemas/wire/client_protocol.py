"""What external simulators and a gateway say to each other. docs/reference/client-protocol.md is the specification."""

import functools
import hmac
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import MAX_AGENT_NAME

PROTOCOL = 2
PROTOCOLS = 1, 2  # that a gateway speaks
HEADER = 8  # the digits of a message's length
MAX_FRAME = 10**HEADER - 1
MAX_EVENTS = 4096
MAX_ID = 200
MAX_NAME = 100

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID)]
Agent = Annotated[str, Meta(max_length=MAX_AGENT_NAME)]
Whole = Annotated[int, Meta(ge=0, le=1 << 62)]
Number = Annotated[float, Meta(ge=-3e38, le=3e38)]  # it fits a float32


class Start(Struct, tag_field="do", tag="start", forbid_unknown_fields=True, omit_defaults=True):
    episode: Id
    training: bool = True
    began: tuple[Whole, Whole] | None = (
        None  # in version 1, as an earlier gateway gave it: the flush epoch and the task
    )


class Act(Struct, tag_field="do", tag="act", forbid_unknown_fields=True, omit_defaults=True):
    """Asks for an action, or with `action` logs one."""

    episode: Id
    obs: Any
    agent: Agent = ""
    mask: Any = None
    action: Any = None
    logp: Number | None = None
    version: Whole | None = None
    state: list[Number] | None = None


class Reward(Struct, tag_field="do", tag="reward", forbid_unknown_fields=True, omit_defaults=True):
    episode: Id
    reward: Number
    agent: Agent = ""


class End(Struct, tag_field="do", tag="end", forbid_unknown_fields=True, omit_defaults=True):
    """Of one agent, or without one of the whole episode."""

    episode: Id
    agent: Agent | None = None
    obs: Any = None
    truncated: bool = False


Event = Start | Act | Reward | End


class Result(Struct, omit_defaults=True):
    action: Any = None
    task: Task | None = None
    began: tuple[int, int] | None = None
    stale: bool = False
    error: str = ""
    keep: str | None = None  # the client keeps the event with this, until it is told to forget it


class Hello(Struct, tag="HELLO"):
    protocol: int
    client: Id
    token: str = ""  # only in version 1
    name: Annotated[str, Meta(max_length=MAX_NAME)] = ""
    session: Annotated[str, Meta(max_length=MAX_ID)] = ""
    sent: Whole = 0
    proof: str = ""


class Events(Struct, tag="EVENTS"):
    number: Whole
    events: list[Raw]
    first: Whole | None = None


class Results(Struct, tag="RESULTS"):
    version: int
    era: int
    results: list[Result]
    forget: list[tuple[int, int]] = []
    unacknowledged: int = 0


class KeptEvent(Struct, gc=False):
    number: Whole
    keep: str
    event: Raw


class Replay(Struct, tag="REPLAY"):
    events: list[KeptEvent]


class GetPolicy(Struct, tag="GET_POLICY"):
    pass


class Chunk(Struct):
    """Of one episode, as RLlink has it."""

    obs: Any
    actions: Any
    rewards: list[Number]
    action_logp: list[Number] | None = None
    action_dist_inputs: list[list[Number]] | None = None
    is_terminated: bool = False
    is_truncated: bool = False


class Rllink(Struct):
    type: Literal["PING", "GET_CONFIG", "GET_STATE", "EPISODES", "EPISODES_AND_GET_STATE"]
    episodes: list[Raw] = []


class _Typed(Struct):
    type: str


Request = Hello | Events | Replay | GetPolicy | Rllink
_KINDS: dict[str, Any] = {"HELLO": Hello, "EVENTS": Events, "REPLAY": Replay, "GET_POLICY": GetPolicy}
_KINDS |= dict.fromkeys(Rllink.__annotations__["type"].__args__, Rllink)
_decoder = functools.cache(msgspec.json.Decoder)
_decode_event = _decoder(Event).decode


def proof(token: str, nonce: str) -> str:
    """Shows that a client has the token, without sending it."""
    return hmac.new(token.encode(errors="surrogateescape"), nonce.encode(), "sha256").hexdigest()


def frame(message: Any) -> bytes:
    body = msgspec.json.encode(message)
    if type(message) is Hello:
        body += b"\r\n\r\n"  # a web server answers that at once, and would otherwise wait for more
    if len(body) > MAX_FRAME:
        raise ProtocolError(f"a message of {len(body):,} bytes is over the limit of {MAX_FRAME:,}")
    return b"%08d%b" % (len(body), body)


def frame_limit(spaces: EnvSpaces) -> int:
    """For requests: 2 MiB, or room for a few observations as text."""
    entries = max(sum(leaf.size for leaf in PolicyLayouts(pair).obs.leaves) for pair in spaces.policies.values())
    return min(max(2 << 20, 64 * entries), MAX_FRAME)


def body_length(header: bytes, limit: int) -> int:
    if not header.isdigit():
        raise ProtocolError(f"a message starts with its length as {HEADER} ASCII digits, not {header!r}")
    if (length := int(header)) > limit:
        raise ProtocolError(f"a message of {length:,} bytes is over the limit of {limit:,}. Send less at a time")
    return length


def parse(data: bytes | Raw, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(data)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"{error!s:.300}".replace("`", "")) from None
    except RecursionError:
        raise ProtocolError("the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        text = bytes(data)
        hint = ". NaN and infinity are not allowed" if b"NaN" in text or b"Infinity" in text else ""
        raise ProtocolError(f"{error}{hint}") from None


def parse_event(data: Raw) -> Event:
    try:
        return _decode_event(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return parse(data, Event)  # which words the error


def parse_request(body: bytes) -> Request:
    if body.startswith(b'{"type":"EVENTS",') and len((request := parse(body, Events)).events) <= MAX_EVENTS:
        return request
    if body and (body[0] & 0xF0 == 0x80 or body[0] in b"\xde\xdf"):  # a MessagePack map
        raise ProtocolError(
            "this is RLlink's MessagePack dialect (Ray 2.49 and later), which carries pickles and is not spoken here. "
            "Use its JSON dialect (Ray 2.41 to 2.48) or rollmq.Client"
        )
    if (name := parse(body, _Typed).type) not in _KINDS:
        raise ProtocolError(f"unknown message type {name!r:.60}")
    request = parse(body, _KINDS[name])
    if len(getattr(request, "events", None) or getattr(request, "episodes", ())) > MAX_EVENTS:
        raise ProtocolError(f"a message may have at most {MAX_EVENTS:,} events or episodes")
    return request
