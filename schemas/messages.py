"""Control messages. docs/wire.md is their specification.

Each holds its sender's whole state, not a change to it, so one that is lost, repeated or late does no harm.
"""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from rollmq.schemas.errors import ProtocolError, SpaceError, VersionMismatch

PROTOCOL = 1
MAX_MESSAGE_BYTES = 256 << 20
CREDIT_BYTES = 64 << 20  # a worker stops stepping while this much is unacknowledged

BEAT_SECONDS = 0.4  # between repeats of a board or a report, in a small fleet

DEFAULT_ADDRESS = "127.0.0.1:7878"  # of a gateway
SHARED = "default"
MAX_AGENT_NAME = 100
BLOCK = 1 << 20  # a run's own slots lie in the first block, and each gateway is leased another whole

Task = dict[str, Any]
Count = Annotated[int, Meta(ge=0)]
Codec = Literal["none", "lz4", "zstd"]
Compression = Literal["auto", "none", "lz4", "zstd"]


class Space(Struct, frozen=True, omit_defaults=True):
    """A Gymnasium space as data. A bound is raw values of `dtype`: one for all entries, or one each."""

    kind: Literal["box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple"]
    dtype: str = ""
    shape: tuple[Count, ...] = ()
    low: bytes = b""
    high: bytes = b""
    keys: tuple[str | int, ...] = ()
    children: tuple["Space", ...] = ()


class Spaces(Struct, frozen=True):
    observation: Space
    action: Space


class EnvSpaces(Struct, frozen=True):
    policies: dict[str, Spaces]  # one, named SHARED, unless agents are mapped to policies
    multi_agent: bool = False


class RunSpec(Struct, frozen=True):
    """The settings that workers need. It names no code."""

    slots: int
    instance_size: int = 1
    seed: int = 0
    env_args: dict[str, Any] = {}
    max_episode_steps: int | None = None
    reseed_steps: int = 1000
    step_timeout: float = 600.0
    concurrency: Literal["none", "threads", "processes"] = "none"
    info_keys: tuple[str, ...] = ()
    agent_policies: dict[str, str] = {}  # a pattern of agent names: the policy of those that match
    pause: bool = False  # outside simulators wait for each new version
    episode_timeout: float = 300.0  # the silence after which theirs are given up
    compress: Compression = "none"
    rank: Count = 0  # of the learner's processes, each of which has its own share of the slots
    ranks: Annotated[int, Meta(ge=1)] = 1
    worker_device: str = ""  # where workers run the policy in torch; without one they use ONNX Runtime

    @property
    def instances(self) -> range:
        """An env object is leased whole, under the number of its first slot."""
        return range(0, self.slots, self.instance_size)[self.rank :: self.ranks]

    @property
    def policy_names(self) -> list[str]:
        return sorted(set(self.agent_policies.values())) or [SHARED]

    def per_policy(self, values: list[Any]) -> Any:
        """As users get them: by name where agents are mapped to policies, and otherwise the only one."""
        return dict(zip(self.policy_names, values, strict=True)) if self.agent_policies else values[0]

    def policy_of(self, agent: str, multi_agent: bool = True) -> int:
        """Its place in `policy_names`. An env that has no agents has one without a name."""
        if not isinstance(agent, str) or len(agent) > MAX_AGENT_NAME or not agent.isprintable():
            raise SpaceError(
                f"the name of agent {agent!r:.40} must be text, and not have over {MAX_AGENT_NAME} characters"
            )
        if agent and not multi_agent:
            raise SpaceError(f'this run has no agents, so leave out {agent!r}, or give its spaces "multi_agent": true')
        mapping = self.agent_policies or {"*": SHARED}
        policy = mapping.get(agent) or next((mapping[key] for key in mapping if fnmatchcase(agent, key)), None)
        if policy is None and not agent:
            raise SpaceError("this run maps agents to policies, so say which agent acts, with agent=NAME")
        if policy is None:
            raise SpaceError(f"agent {agent!r} has no policy. Add --agent-policy {agent}=POLICY")
        return self.policy_names.index(policy)

    def steps_in(self, fragment: "Fragment") -> int:
        return (fragment.end.step - fragment.start) * (1 if fragment.outside else self.instance_size)


class Position(Struct, frozen=True, array_like=True, gc=False):
    """Where an instance stands in its history. The tuples have an entry for each of its slots, or none at first."""

    step: Count = 0  # calls of the env's `step`
    seeded: int = -1  # the step of the last seeded reset; -1 when the next reset must be seeded
    running: bool = False
    era: int = 0
    order: int = -1
    done: tuple[int, ...] = ()  # of that order's quota
    episodes: tuple[int, ...] = ()  # the last that began
    tasks: tuple[int, ...] = ()

    def needs_replay(self, reseed_steps: int) -> bool:
        return self.seeded >= 0 and (self.running or self.step - self.seeded < reseed_steps)


class Order(Struct, frozen=True):
    """One batch's worth of work: `steps` for each instance, `episodes` over all slots, or a part of a stream."""

    number: int
    version: int = 0
    policies: dict[str, tuple[str, ...]] = {}  # the graph of each policy, or one for each task; absent: random
    opponents: tuple[str, ...] = ()  # frozen graphs for all agents but one; "" is random
    tasks: tuple[Task, ...] = ()
    era: int = 0  # raised by a flush: an episode never spans two eras
    steps: int = 0
    episodes: int = 0
    deterministic: bool = False
    stream: int = 0  # steps, from whichever slots make them. Workers go on, on credit, until another order comes
    max_lag: int = 0

    @property
    def graphs(self) -> set[str]:
        return {name for names in (*self.policies.values(), self.opponents) for name in names if name}

    def quota(self, slot: int, slots: int) -> int:
        return self.steps or len(range(slot, self.episodes, slots))

    def owed(self, slot: int, slots: int, position: Position) -> bool:
        """Whether the instance that begins at `slot` still has work to do on this order."""
        if self.stream:
            return True
        if position.order != self.number:
            return position.order < self.number and self.quota(slot, slots) > 0
        if self.steps:
            return min(position.done, default=self.steps) < self.steps
        return any(done < self.quota(slot + index, slots) for index, done in enumerate(position.done))

    def task_index(self, slot: int, slots: int, done: int) -> int:
        """The task of the episode that a slot starts after `done` others; -1 for one beyond its quota."""
        if self.episodes and done >= self.quota(slot, slots):
            return -1
        return (slot + done * slots if self.episodes else slot) % (len(self.tasks) or 1)


class Reset(Struct, frozen=True, array_like=True, gc=False):
    """One call of the env's `reset`, for some of an instance's slots."""

    step: Count
    seeded: bool
    subs: tuple[Count, ...]  # slots, counted from the instance's first
    episodes: tuple[int, ...]
    tasks: tuple[Task | None, ...]


class Page(Struct, frozen=True, array_like=True, gc=False):
    """What it takes to repeat one fragment, from its seeded reset if it has one. Only workers read it."""

    resets: tuple[Reset, ...]
    actions: tuple[bytes, ...]  # an array for each leaf of each policy's action space
    checksums: tuple[int, ...]  # since the seeded reset: for each policy, of each observation leaf and of the rewards
    carry: tuple[bytes, ...] = ()  # for each policy, what replay cannot rebuild: open rows' logp, recurrent state


class Lease(Struct, frozen=True):
    slot: Count
    token: int
    position: Position
    log: tuple[Page, ...] = ()  # since the last seeded reset
    no_log: str = ""  # why there is none, where one is needed


class Board(Struct, frozen=True, tag="board"):
    """Learner to all workers."""

    incarnation: str
    revision: int
    spec: RunSpec
    brokers: tuple[str, ...]
    orders: tuple[Order, ...]  # those still open
    closed: bool = False
    spaces: EnvSpaces | None = None  # for gateways, while one waits for them
    broker_keys: dict[str, str] = {}  # the public key of each broker that has one
    beat: Annotated[float, Meta(gt=0, le=60)] = BEAT_SECONDS


class Plan(Struct, frozen=True, tag="plan"):
    """Learner to one worker."""

    incarnation: str
    worker: str
    revision: int
    tokens: dict[int, int]  # of every instance that the worker holds, by its first slot
    leases: tuple[Lease, ...]  # those that it has not confirmed
    received: int  # acknowledges all parcels up to this number
    admitted: bool  # its spaces are the run's
    first_order: int = 0  # earlier orders on a board that is out of date must not be begun
    resends: int = 0  # changes when unacknowledged parcels are to be sent again
    refusal: str = ""
    credit: int = 0  # in a stream, the steps that it may make beyond those of the parcels `received`
    credit_from: int = 0  # the order that it must have before it spends that


class Identity(Struct, frozen=True):
    name: str
    host: str
    pid: int
    env_id: str = ""  # compared, never imported; empty for a factory
    max_slots: Count | None = None
    parent: str = ""  # the incarnation that started this worker, if one did
    ports: tuple[str, ...] = ()  # a gateway's
    restarts: int = 0  # of the processes that it replaces


class Failure(Struct, frozen=True):
    slot: int
    token: int
    step: int
    kind: Literal["raised", "invalid", "crashed"]  # "invalid" would fail again, so it is not retried
    summary: str
    traceback: str = ""
    task: int | None = None  # the task that a failed reset was given
    order: int = -1  # whose task that is


class Report(Struct, frozen=True, tag="report"):
    """Worker to learner."""

    incarnation: str
    worker: Identity
    serial: int
    revision: int  # of the last plan that it took
    sent: Count
    acknowledged: Count
    ready: dict[int, float]  # token: seconds that its env took to build
    failures: tuple[Failure, ...] = ()
    spaces: EnvSpaces | None = None  # until it is admitted
    replayable: bool = True
    step_seconds: float = 0.0
    leaving: bool = False
    version: int = 0  # of the order that it last worked on


class Busy(Struct, frozen=True, tag="busy"):
    """Supervisor to learner: the worker is silent because it is inside an env, and it lives."""

    worker: str
    slot: int
    call: str
    seconds: float


class Death(Struct, frozen=True, tag="death"):
    """Supervisor to learner. `slot` is the one whose env is to blame."""

    worker: str
    slot: int | None
    summary: str
    traceback: str = ""


class Broker(Struct, frozen=True, tag="broker"):
    """Broker to learner: workers connect to `front`, the learner to `back`."""

    front: str
    back: str
    key: str = ""  # its public one, if it encrypts


class NewTasks(Struct, frozen=True, tag="tasks"):
    """`rollmq tasks` to learner, repeated until the run's status names the request."""

    request: str
    tasks: tuple[Task, ...]


class Fragment(Struct, frozen=True, array_like=True, gc=False):
    """The steps of one instance from `start` up to `end.step`, all of one order."""

    slot: Count
    token: int
    start: Count
    end: Position
    rows: tuple[Count, ...]  # for each policy
    page: Page
    dropped: Count = 0  # rows that a flush left open, or that lay beyond a quota of episodes
    late_rewards: Count = 0  # rewards for agents that had left
    broken: str = ""  # why it does not continue the instance's history exactly
    expired: Count = 0  # outside episodes that were abandoned

    @property
    def outside(self) -> bool:
        """A gateway's. It has no history to continue, and each of its rows is a step."""
        return self.slot >= BLOCK


class Extras(Struct, frozen=True, array_like=True):
    """The widths of a policy's optional columns; 0 where one is absent."""

    mask: Annotated[int, Meta(ge=0, le=1 << 24)] = 0
    state: Annotated[int, Meta(ge=0, le=1 << 24)] = 0


class Parcel(Struct, frozen=True, tag="parcel"):
    """The header of one ZeroMQ message, which carries the rows of these fragments in this sequence."""

    incarnation: str
    worker: str
    number: int
    fragments: tuple[Fragment, ...]
    extras: tuple[Extras, ...]  # for each policy
    seconds: tuple[float, float] = (0.0, 0.0)  # of work since the last parcel, and of inference within that
    codec: Codec = "none"
    sizes: tuple[Count, ...] = ()  # of the other frames before they were compressed


Upward = Report | Busy | Death | Broker | NewTasks
Downward = Board | Plan
Message = Upward | Downward | Parcel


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
