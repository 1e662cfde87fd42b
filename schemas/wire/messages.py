"""The control messages, and the header of a data message. docs/reference/wire-format.md is their specification.

Each control message holds its sender's whole state and not a change to it, so one that is lost, repeated or late does
no harm.
"""

import heapq
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from rollmq.schemas.errors import ProtocolError, VersionMismatch
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.wire.orders import Fragment, Lease, Order, Task, Trace, Whole
from rollmq.schemas.wire.run_spec import RunSpec

PROTOCOL = 1
MAX_MESSAGE_BYTES = 256 << 20
CREDIT_BYTES = 64 << 20  # a worker stops stepping while this much is unacknowledged

HEARTBEAT_SECONDS = 0.4  # between repeats of the run state or of a report, in a small fleet


Codec = Literal["none", "lz4", "zstd"]


class RunState(Struct, frozen=True, tag="board"):
    """From the learner to all workers."""

    incarnation: str  # a random name for one start of a learner
    revision: int
    spec: RunSpec
    brokers: tuple[str, ...]
    orders: tuple[Order, ...]  # those still open
    closed: bool = False
    spaces: EnvSpaces | None = None  # for gateways, while one waits for them
    broker_keys: dict[str, str] = {}  # the public key of each broker that has one
    heartbeat: Annotated[float, Meta(gt=0, le=60)] = msgspec.field(default=HEARTBEAT_SECONDS, name="beat")


class Assignment(Struct, frozen=True, tag="plan"):
    """From the learner to one worker."""

    incarnation: str
    worker: str
    revision: int
    tokens: dict[int, int]  # of every instance that the worker holds, by its first slot
    leases: tuple[Lease, ...]  # those that it has not confirmed
    received: int  # acknowledges all data messages up to this number
    admitted: bool  # its spaces are the run's
    first_order: int = 0  # earlier orders in a run state that is out of date must not be begun
    resends: int = 0  # changes when unacknowledged data messages are to be sent again
    refusal: str = ""
    credit: int = 0  # in a stream, the steps that it may make beyond those of the messages `received`
    credit_from: int = 0  # the order that it must have before it spends that
    evaluates: bool = False  # its supervisor is to run a second process beside it, for the run's evaluation
    awaited_clients: tuple[str, ...] = ()  # a gateway sends their steps whatever its credit


class Identity(Struct, frozen=True):
    name: str
    host: str
    pid: int
    env_id: str = ""  # compared, never imported; empty for a factory
    max_slots: Whole | None = None
    parent: str = ""  # the incarnation that started this worker, if one did
    ports: tuple[str, ...] = ()  # a gateway's
    restarts: int = 0  # of the processes that it replaces
    kernels: int = 0  # the version of its compiled kernels, or 0 if it has none
    spec_revision: int = 0
    wrappers: tuple[str, ...] = ()  # that its own command line names
    pair: str = ""  # it shares this with the process that evaluates beside it, also after either is replaced
    step_protocol: int = 0  # the version in which it takes actions from the learner, or 0 if it cannot
    ticket: str = ""  # a secret that no other worker can read, by which it proves its name on the data path

    @property
    def routing_id(self) -> str:
        """At a relay, which would give this worker's requests to anybody who knew it."""
        return self.ticket or self.name


class Failure(Struct, frozen=True):
    slot: int
    token: int
    step: int
    kind: Literal["raised", "invalid", "crashed"]  # "invalid" would fail again, so it is not retried
    summary: str
    traceback: str = ""
    task: int | None = None  # the task that a failed reset was given
    order: int = -1  # whose task that is
    trace: Trace | None = None  # unless the env is not to blame, or its calls are too many
    call: str = ""  # of the env, such as "build"; empty if the fault was found outside one


class Restore(Struct, frozen=True, array_like=True):
    """How far the replay of a lost env has come."""

    slot: int
    step: Whole
    steps: Whole


def furthest_to_go(restores: Iterable[Restore]) -> list[Restore]:
    """The few that a report or a status lists."""
    return heapq.nsmallest(8, restores, key=lambda one: (one.step - one.steps, one.slot))


class Memory(Struct, frozen=True, array_like=True):
    """The resident bytes of a worker with its subprocesses. 0 is unknown."""

    now: Whole = 0
    base: Whole = 0  # when its envs had been built
    peak: Whole = 0  # of the last few readings, so that it still has a subprocess that was just killed


class Report(Struct, frozen=True, tag="report"):
    """From a worker to the learner."""

    incarnation: str
    worker: Identity
    serial: int
    revision: int  # of the last assignment that it took
    sent: Whole
    acknowledged: Whole
    ready: dict[int, float]  # token: seconds that its env took to build
    failures: tuple[Failure, ...] = ()
    spaces: EnvSpaces | None = None  # until it is admitted
    replayable: bool = True
    step_seconds: float = 0.0
    leaving: bool = False
    version: int = 0  # of the order that it last worked on
    fingerprint: Fingerprint | None = None  # until it is admitted, and after that if it has changed
    answering: bool = False  # it is at work on a request
    inexact_causes: tuple[str, ...] = ()  # as in a data message, for a run that has none
    memory: Memory = Memory()
    restoring: Whole = 0  # instances whose replay is under way
    restores: tuple[Restore, ...] = ()  # the few of those that have the furthest to go
    replayed_steps: Whole = 0  # that this process has repeated for this incarnation
    uncut_steps: Whole = 0  # that it has made, and that are in no fragment yet


LOADING = -1  # in place of a slot, for a worker that is busy with a policy


class Busy(Struct, frozen=True, tag="busy"):
    """From a supervisor to the learner: the worker is silent because it is inside an env or loads, and it lives."""

    worker: str
    slot: int
    call: str
    seconds: float


class Death(Struct, frozen=True, tag="death"):
    """From a supervisor to the learner. `slot` is the one whose env is to blame."""

    worker: str
    slot: int | None
    summary: str
    traceback: str = ""
    memory: Whole = 0  # the resident bytes of the worker's own process, shortly before
    trace: Trace | None = None  # of that slot, if its lease asked for a journal
    call: str = ""  # that the slot's env was in


class Broker(Struct, frozen=True, tag="broker"):
    """From a broker to the learner: workers connect to `front`, the learner to `back`."""

    front: str
    back: str
    key: str = ""  # its public one, if it encrypts
    relay: tuple[str, str] | None = None  # a further front and back, between which messages pass both ways


class NewTasks(Struct, frozen=True, tag="tasks"):
    """From `rollmq tasks` to the learner, repeated until the run's status names the request."""

    request: str
    tasks: tuple[Task, ...]


class OptionalColumns(Struct, frozen=True, array_like=True):
    """The widths of a policy's optional columns; 0 where one is absent."""

    mask: Annotated[int, Meta(ge=0, le=1 << 24)] = 0
    state: Annotated[int, Meta(ge=0, le=1 << 24)] = 0
    # The shape of each info key, if any of them is an array.
    info_shapes: tuple[tuple[Annotated[int, Meta(ge=1, le=1 << 24)], ...], ...] = ()


class DataMessage(Struct, frozen=True, tag="parcel"):
    """The header of one ZeroMQ message, which carries the rows of these fragments in this order."""

    incarnation: str
    worker: str
    number: int
    fragments: tuple[Fragment, ...]
    optional_columns: tuple[OptionalColumns, ...] = msgspec.field(name="extras")  # for each policy
    seconds: tuple[float, float] = (0.0, 0.0)  # of work since the last message, and of inference within that
    codec: Codec = "none"
    sizes: tuple[Whole, ...] = ()  # of the other frames before they were compressed
    inexact_causes: tuple[str, ...] = ()  # why the worker's envs would not give these rows again
    episode_values: tuple[bytes, ...] = ()  # for each policy; none if the sender does not look at `info`
    ticket: str = ""  # as in the sender's identity


ToLearner = Report | Busy | Death | Broker | NewTasks
ToWorker = RunState | Assignment
Message = ToLearner | ToWorker | DataMessage


class _Envelope(Struct):
    protocol: int
    body: msgspec.Raw = msgspec.Raw(b"null")


_envelopes = msgspec.json.Decoder(_Envelope)
_bodies = msgspec.json.Decoder(Message)


def encode(message: Message) -> bytes:
    return msgspec.json.encode({"protocol": PROTOCOL, "body": message})


def decode(data: bytes | memoryview) -> Message:
    if len(data) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a control message of {len(data):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
    try:
        envelope = _envelopes.decode(data)
        if envelope.protocol != PROTOCOL:
            raise VersionMismatch(
                f"the peer speaks protocol version {envelope.protocol} and this process version {PROTOCOL}. "
                "Install the same rollmq release on every machine."
            )
        return _bodies.decode(envelope.body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from None
