"""The settings of a run that its workers need."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces.description import DEFAULT_MAX_ITEMS, DEFAULT_POLICY
from rollmq.schemas.wire.orders import Fragment, Whole

SPEC_REVISION = 4  # of the fields that a worker knows
VARYING_REVISION = 2  # the first that has `max_items`, and carries texts and sequences
CHUNKS_REVISION = 3  # the first that reads a policy in chunks
STORED_TASKS_REVISION = 4  # the first that fetches an order's tasks by their name
MAX_AGENT_NAME = 100
DEFAULT_RESEED_STEPS = 1000
DEFAULT_STEP_TIMEOUT = 600.0
DEFAULT_EPISODE_TIMEOUT = 300.0

Compression = Literal["auto", "none", "lz4", "zstd"]
Concurrency = Literal["none", "threads", "processes"]


@dataclass(frozen=True)
class PolicyMapping:
    """Which policy acts for which agent."""

    patterns: dict[str, str]  # from a pattern of agents' names to a policy's name; empty if all share one policy

    @property
    def names(self) -> list[str]:
        return sorted(set(self.patterns.values())) or [DEFAULT_POLICY]

    def per_policy(self, values: list[Any]) -> Any:
        """One value for each policy, as users get them: by name if agents are mapped, and otherwise the only one."""
        return dict(zip(self.names, values, strict=True)) if self.patterns else values[0]

    def pattern_of(self, agent: str) -> str | None:
        """The one that gives an agent its policy: its own name, or else the first that matches."""
        if agent in self.patterns:
            return agent
        return next((pattern for pattern in self.patterns if fnmatchcase(agent, pattern)), None)

    def policy_of(self, agent: str, multi_agent: bool = True) -> int:
        """The policy's index in `names`. An env without agents has one whose name is empty."""
        if not isinstance(agent, str) or len(agent) > MAX_AGENT_NAME or not agent.isprintable():
            raise SpaceError(
                f"the name of agent {agent!r:.40} must be text, and not have over {MAX_AGENT_NAME} characters"
            )
        if agent and not multi_agent:
            raise SpaceError(f'this run has no agents, so leave out {agent!r}, or give its spaces "multi_agent": true')
        if not self.patterns:
            return 0
        pattern = self.pattern_of(agent)
        if pattern is None and not agent:
            raise SpaceError("this run maps agents to policies, so say which agent acts, with agent=NAME")
        if pattern is None:
            raise SpaceError(f"agent {agent!r} has no policy. Add --agent-policy {agent}=POLICY")
        return self.names.index(self.patterns[pattern])


class RunSpec(Struct, frozen=True, kw_only=True):
    """No code is imported on its word. A message may leave out any field that has a default."""

    slots: int
    instance_size: int = 1  # the slots of one env object
    seed: int = 0
    env_args: dict[str, Any] = {}  # as `encode_arguments` gives them
    max_episode_steps: int | None = None
    reseed_steps: int = DEFAULT_RESEED_STEPS
    recycle_steps: Whole = 0  # after so many an env is built anew, where that changes nothing; 0 for never
    step_timeout: float = DEFAULT_STEP_TIMEOUT
    concurrency: Concurrency = "none"
    info_keys: tuple[str, ...] = ()
    agent_policies: dict[str, str] = {}
    pause: bool = False  # external simulators wait for each new version
    pace_clients: bool = False  # they wait whenever they are a batch ahead of the learner
    client_wait: float = 0.0  # how long a full batch may wait for the step of a slow client
    knows_clients: bool = False  # the learner takes a step only once, though a client sends it to two gateways
    episode_timeout: float = DEFAULT_EPISODE_TIMEOUT
    compress: Compression = "none"
    rank: Whole = 0  # of the learner's processes, each of which has its own share of the slots
    ranks: Annotated[int, Meta(ge=1)] = 1
    worker_device: str = ""  # where workers run the policy in torch; without one they use ONNX Runtime
    allow_other_code: bool = False
    no_replay: bool = False  # the env must make no step but those that are ordered
    wrappers: tuple[str, ...] = ()  # compared with those of a worker's own command line, and never imported
    frame_stack: int = 1
    drop_obs: tuple[str, ...] = ()
    critic_only: tuple[str, ...] = ()
    max_items: Annotated[int, Meta(ge=1)] = DEFAULT_MAX_ITEMS
    episode_keys: tuple[str, ...] = ()
    first_slot: Whole = 0  # what a factory is told that slot 0 is, so that evaluation's envs take other ports
    record: bool = False  # fragments carry all their calls, so that any episode can be replayed later
    stepped: bool = False  # the learner sends each action, and gives no orders

    @property
    def newer_settings(self) -> list[str]:
        """The flags in use that a worker without `SPEC_REVISION` would ignore."""
        used = {
            "--wrapper": self.wrappers,
            "--frame-stack": self.frame_stack > 1,
            "--drop-obs": self.drop_obs,
            "--critic-only": self.critic_only,
            "--episode-key": self.episode_keys,
            "--recycle-steps": self.recycle_steps,
        }
        return [flag for flag, value in used.items() if value]

    @property
    def instances(self) -> range:
        """The first slot of each env object, which is the number that it is leased under."""
        return range(0, self.slots, self.instance_size)[self.rank :: self.ranks]

    @property
    def policies(self) -> PolicyMapping:
        return PolicyMapping(self.agent_policies)

    def steps_in(self, fragment: Fragment) -> int:
        return (fragment.end.step - fragment.start) * (1 if fragment.external else self.instance_size)


def evaluation_run(run: str) -> str:
    """The name under which a run's evaluation meets its workers."""
    return f"{run}/eval"
