"""The settings of a run, each with its default and its help. Flags, TOML keys and keywords are made from these fields.

The learner reads these objects directly. Workers get their share as a `RunSpec`.
"""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollmq.schemas.env_arguments import encode_arguments
from rollmq.schemas.errors import UsageError
from rollmq.schemas.spaces.description import DEFAULT_MAX_ITEMS
from rollmq.schemas.wire.orders import Whole
from rollmq.schemas.wire.run_spec import (
    DEFAULT_EPISODE_TIMEOUT,
    DEFAULT_RESEED_STEPS,
    DEFAULT_STEP_TIMEOUT,
    Compression,
    Concurrency,
    RunSpec,
)

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Seed = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Engine = Literal["auto", "native", "torch"]

DEFAULT_ADDRESS = "127.0.0.1:7878"  # of a gateway
LOOPBACK = "127.0.0.1:0"  # where a broker listens by default, on free ports
DEFAULT_WAIT = 300.0
DEFAULT_MAX_LAG = 4
DEFAULT_EVAL_EPISODES = 20


def setting(default: Any, help: str, metavar: str = "N", *, flag: str = "", fixed: bool = True) -> Any:
    """A `fixed` setting shapes the result, so a resumed run must keep it."""
    metadata = {"help": help, "metavar": metavar, "flag": flag, "fixed": fixed}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def flag(field: dataclasses.Field) -> str:
    return "--" + (field.metadata.get("flag") or field.name.replace("_", "-"))


@dataclass(frozen=True)
class ConnectionSettings:
    redis: str | None = setting(
        None,
        "The Redis server at which the parts of a run meet. A learner without one starts its own.",
        "URL",
        fixed=False,
    )
    run: Annotated[str, Meta(min_length=1, max_length=200)] = setting(
        "default", "The name of the run on that server.", "NAME", fixed=False
    )
    keys: str | None = setting(
        None, "This role's key file from `rollmq keygen`, or the folder that holds it.", "FILE", fixed=False
    )
    connect_timeout: Seconds = setting(15.0, "How long to try to reach Redis at the start.", "SECONDS", fixed=False)


@dataclass(frozen=True)
class FleetSettings(ConnectionSettings):
    wait: Seconds = setting(DEFAULT_WAIT, "How long to wait for a missing part of the run.", "SECONDS", fixed=False)
    env_args: dict[str, Any] = setting(
        {}, "A keyword argument for the env. The value is read as JSON if it can be.", "KEY=VALUE", flag="env-arg"
    )
    wrappers: tuple[str, ...] = setting(
        (),
        "Wrap the env in one of Gymnasium's wrappers, or in FILE.py:NAME. Arguments go in brackets, as in a call.",
        "NAME[(KEY=VALUE, ...)]",
        flag="wrapper",
    )
    heartbeat: str | None = setting(None, "Touch this file every second, for a liveness probe.", "FILE", fixed=False)


@dataclass(frozen=True)
class EnvSettings(FleetSettings):
    """Which envs run, and how."""

    envs: Annotated[int, Meta(ge=1, le=1 << 20)] = setting(16, "How many envs run, over all workers.")
    workers: Whole | None = setting(
        None, "How many worker processes to start here. With 0, wait for a fleet. Default: one per CPU.", fixed=False
    )
    seed: Seed = setting(0, "The seed of the envs, the actions and the learner.")
    max_episode_steps: Count | None = setting(None, "Truncate episodes after this many steps.")
    envs_per_instance: Count = setting(1, "How many envs one vector env or batched simulator holds.")
    env_concurrency: Concurrency = setting(
        "none", "Give each env its own thread or process.", "none|threads|processes", fixed=False
    )
    agent_policies: dict[str, str] = setting(
        {}, "Give the agents whose names match the pattern a policy of their own.", "PATTERN=NAME", flag="agent-policy"
    )
    info_keys: tuple[str, ...] = setting(
        (), "Keep this key of the env's `info`, a number or an array, as a column and a metric.", "KEY", flag="info-key"
    )
    episode_keys: tuple[str, ...] = setting(
        (),
        "Report this key of the env's `info` for whole episodes. Dots lead into nested dicts.",
        "KEY[:last|sum|mean]",
        flag="episode-key",
        fixed=False,
    )
    frame_stack: Annotated[int, Meta(ge=1, le=1024)] = setting(1, "Give the policy the last N observations.")
    drop_obs: tuple[str, ...] = setting((), "Leave this key out of a Dict observation.", "KEY")
    critic_only: tuple[str, ...] = setting(
        (), "Show this key of a Dict observation to the critic alone. `state` is a PettingZoo env's state().", "KEY"
    )
    max_items: Annotated[int, Meta(ge=1, le=1 << 20)] = setting(
        DEFAULT_MAX_ITEMS, "The most items that a Sequence in an observation may have."
    )
    no_replay: bool = setting(
        False, "Never repeat steps to restore a lost env. Use it for envs with side effects.", fixed=False
    )
    reseed_steps: Whole = setting(
        DEFAULT_RESEED_STEPS,
        "After this many steps, an env's next reset gets a new seed. Restoring an env repeats its steps since then.",
    )
    recycle_steps: Whole = setting(
        0, "Build an env anew at its first seeded reset after this many steps, to free leaked memory.", fixed=False
    )
    step_timeout: Seconds = setting(
        DEFAULT_STEP_TIMEOUT, "How long an env may take to be built, to reset or to step.", "SECONDS", fixed=False
    )
    worker_timeout: Annotated[float, Meta(ge=1, le=1e9)] = setting(
        10.0, "How long a worker may be silent before its envs move to other workers.", "SECONDS", fixed=False
    )
    allow_other_code: bool = setting(
        False, "Admit workers whose source files of the env differ from the run's. It is then not exact.", fixed=False
    )
    compress: Compression = setting(
        "auto", "Compress the rows that workers send. auto uses lz4 for images.", "auto|none|lz4|zstd", fixed=False
    )
    worker_device: str | None = setting(
        None, "Make workers run the policy with torch on this device. By default they need no torch.", "cpu|cuda"
    )


@dataclass(frozen=True)
class TlsSettings:
    tls_cert: str | None = setting(
        None, "Speak TLS at --listen with this PEM certificate, such as keygen's server.pem.", "FILE", fixed=False
    )
    tls_key: str | None = setting(None, "Its private key, if that is in another file.", "FILE", fixed=False)


@dataclass(frozen=True)
class ListenerSettings(TlsSettings):
    listen: str | None = setting(
        None, f"The address that external simulators connect to. Default: {DEFAULT_ADDRESS}.", "HOST:PORT", fixed=False
    )
    rllink: str | None = setting(None, "An address for clients that speak RLlink.", "HOST:PORT", fixed=False)
    insecure: bool = setting(False, "Let a port that has no key or token face the network.", fixed=False)


@dataclass(frozen=True)
class SamplingSettings(ListenerSettings, EnvSettings):
    """All that a sampler needs: the envs, and how sampling keeps time with learning."""

    horizon: Count = setting(64, "How many steps each env makes in an iteration.", "T")
    lag: Annotated[int, Meta(ge=0, le=64)] = setting(
        0, "Sample this many batches ahead of learning. The run stays reproducible.", "K"
    )
    stream: bool = setting(False, "Let envs run freely, and never wait for a slow one. The run is not reproducible.")
    max_lag: Whole | None = setting(
        None, f"In a stream, drop rows that are more than K versions old. Default: {DEFAULT_MAX_LAG}.", "K"
    )
    external: bool = setting(False, "Take steps from simulators that connect as clients.")
    spaces_from: Any = setting(
        None, "Where to read the clients' spaces from, if the run has no ENV.", "ENV|FILE.json", fixed=False
    )
    batch_steps: Count | None = setting(
        None, "How many steps an iteration has, over all clients. Default: envs times horizon."
    )
    episode_timeout: Seconds = setting(
        DEFAULT_EPISODE_TIMEOUT,
        "How long a client's episode may be silent before it is given up.",
        "SECONDS",
        fixed=False,
    )
    pace_clients: bool = setting(
        False, "Make clients that outrun the learner wait, in place of dropping their rows.", fixed=False
    )
    client_wait: Annotated[float, Meta(ge=0, le=1e9)] = setting(
        10.0, "How long a full batch may wait for a slow client's step. 0 never waits.", "SECONDS", fixed=False
    )

    def __post_init__(self) -> None:
        for name in ("listen", "rllink", "spaces_from", "batch_steps", "pace_clients", "tls_cert", "tls_key"):
            if getattr(self, name) and not self.external:
                raise UsageError(f"--{name.replace('_', '-')} is for external simulators. Add --external.")
        if self.external and self.worker_device:
            raise UsageError("External simulators get the policy as ONNX. Leave out --worker-device.")
        if self.external and self.lag:
            raise UsageError("External simulators follow no schedule. Leave out --lag, or pause them with --lag 0.")
        if self.lag and (self.stream or self.max_lag is not None):
            raise UsageError(
                "--lag follows a fixed schedule, and --stream, which --max-lag bounds, follows none. Choose one."
            )

    @property
    def steps_per_batch(self) -> int:
        return self.batch_steps or self.envs * self.horizon

    @property
    def streams(self) -> bool:
        """Whether batches are made of whichever steps arrive first."""
        return self.stream or self.external

    @property
    def samples_ahead(self) -> bool:
        """Whether workers go on during an update, so that rows may come from older weights."""
        return bool(self.lag or self.streams)

    @property
    def module_engine(self) -> Engine:
        """What workers run a published torch module with."""
        return "torch"

    @property
    def pauses_clients(self) -> bool:
        return self.external and not self.stream

    def spec(self) -> RunSpec:
        """Checks the settings that workers need, and gathers them."""
        self._check_for_workers()
        return RunSpec(
            slots=self.envs if self.spaces_from is None else 0,
            instance_size=self.envs_per_instance,
            seed=self.seed,
            env_args=encode_arguments(self.env_args),
            max_episode_steps=self.max_episode_steps,
            reseed_steps=self.reseed_steps,
            recycle_steps=self.recycle_steps,
            step_timeout=self.step_timeout,
            concurrency=self.env_concurrency,
            info_keys=tuple(dict.fromkeys(self.info_keys)),
            agent_policies=self.agent_policies,
            pause=self.pauses_clients,
            pace_clients=self.pace_clients,
            client_wait=self.client_wait,
            episode_timeout=self.episode_timeout,
            compress=self.compress,
            worker_device=self.worker_device or "",
            allow_other_code=self.allow_other_code,
            no_replay=self.no_replay,
            wrappers=self.wrappers,
            frame_stack=self.frame_stack,
            drop_obs=tuple(sorted(set(self.drop_obs))),
            critic_only=tuple(sorted(set(self.critic_only))),
            max_items=self.max_items,
            episode_keys=tuple(dict.fromkeys(self.episode_keys)),
        )

    def _check_for_workers(self) -> None:
        from rollmq.schemas.rows import RESERVED  # `rollmq --help` has no use for NumPy
        from rollmq.schemas.wire.episode_values import parse_episode_keys

        if self.envs % self.envs_per_instance:
            raise UsageError(
                f"--envs ({self.envs}) must be a multiple of --envs-per-instance ({self.envs_per_instance})."
            )
        if self.workers == 0 and not self.redis:
            raise UsageError("--workers 0 waits for a fleet, so it needs the --redis URL at which they meet.")
        if self.worker_device and not re.fullmatch(r"cpu|cuda(:\d+)?", self.worker_device):
            raise UsageError(f"--worker-device is cpu, cuda or cuda:N, not {self.worker_device!r}.")
        for name in self.agent_policies.values():
            if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
                raise UsageError(f"The policy name {name!r} becomes a file's name. Use letters, digits, - and _.")
        parse_episode_keys(self.episode_keys)
        for key in set(self.info_keys).intersection(RESERVED):
            raise UsageError(f"--info-key {key} is the name of one of the batch's own columns. Rename it in a wrapper.")


@dataclass(frozen=True)
class RunSettings(SamplingSettings):
    """Those of a run that goes on by itself, iteration after iteration."""

    steps: Count = setting(100_000, "How many env steps to make in all, rounded up to whole iterations.", fixed=False)
    tasks: Any = setting(
        None, "The tasks: a JSON file with a list, an earlier run's tasks.jsonl, or FILE.py:function.", "FILE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_lag is not None and not self.stream:
            raise UsageError("--max-lag bounds a stream. Add --stream, or use --lag for a fixed one.")
        if self.rllink and self.tasks is not None:
            raise UsageError("RLlink has no message for tasks. Leave out --tasks, or use --listen and rollmq.Client.")


@dataclass(frozen=True)
class TrainSettings(RunSettings):
    algo: Any = setting("ppo", "The algorithm: ppo, a2c, impala, dqn, sac, maml, or a FILE.py of your own.", "NAME")
    set: dict[str, Any] = setting(
        {},
        "Set one of the algorithm's settings, such as lr=3e-4. docs/reference/algorithms.md lists them.",
        "KEY=VALUE",
    )
    out: str | None = setting(None, "The run's folder. Default: a new one under runs/.", "DIR", fixed=False)
    resume: bool = setting(False, "Continue the run in --out, with its stored settings.", fixed=False)
    record: bool = setting(False, "Keep every batch, as Parquet, in the run's folder.", fixed=False)
    iterations: Count | None = setting(None, "Train for this many iterations, in place of --steps.", fixed=False)
    episodes_per_iteration: Count | None = setting(None, "Make each batch of this many whole episodes.")
    flush_every_iteration: bool = setting(False, "Start every batch with new episodes.")
    self_play: Count | None = setting(
        None, "Play against frozen copies of the policy, and add a copy every N iterations."
    )
    policy: Any = setting(None, "A function that builds your own torch module from the two spaces.", "FILE.py:FACTORY")
    policy_args: dict[str, Any] = setting(
        {}, "A keyword argument for --policy. The value is read as JSON if it can be.", "KEY=VALUE", flag="policy-arg"
    )
    init_from: str | None = setting(None, "Start from the weights and normalisers of this run or snapshot.", "DIR")
    eval_every: Count | None = setting(
        None, "Evaluate the policy every so many steps, and keep the best one in best/.", "STEPS", fixed=False
    )
    eval_episodes: Count | None = setting(
        None, f"How many episodes an evaluation plays. Default: {DEFAULT_EVAL_EPISODES}.", fixed=False
    )
    eval_envs: Count | None = setting(
        None, "How many further envs evaluation has. Default: as many as --envs or as its episodes.", fixed=False
    )
    eval_tasks: Any = setting(
        None, "The tasks of evaluation: a JSON file with a list. Default: those of training.", "FILE", fixed=False
    )
    eval_opponent: str | None = setting(
        None, "The frozen opponent in evaluation. Default with --self-play: random.", "random|DIR", fixed=False
    )
    stop_at: float | None = setting(
        None, "End the run once an evaluation's mean return reaches this.", "RETURN", fixed=False
    )
    keep_every: Count | None = setting(
        None, "Keep the policy every so many steps, in snapshots/STEP/.", "STEPS", fixed=False
    )
    engine: Engine = setting(
        "auto", "What computes the policy. auto takes the compiled engine, native, where it can.", "auto|native|torch"
    )
    device: str = setting("cpu", "The learner's torch device, such as cuda.", "DEVICE")
    threads: Annotated[int, Meta(ge=1, le=1024)] = setting(1, "How many threads the learner's updates use.")
    checkpoint_seconds: Annotated[float, Meta(ge=0, le=1e9)] = setting(
        30.0, "The time between checkpoints.", "SECONDS", fixed=False
    )
    ranks: Count = setting(1, "How many learner processes there are. Under torchrun, it is torchrun's number.")
    tensorboard: bool = setting(False, "Write TensorBoard's files into the run's folder.", fixed=False)
    wandb: str | None = setting(None, "Track the run in this project of Weights & Biases.", "PROJECT", fixed=False)
    mlflow: str | None = setting(None, "Track the run in this MLflow server or store.", "URI", fixed=False)
    prometheus: str | None = setting(None, "Serve metrics for Prometheus at this address.", "HOST:PORT", fixed=False)

    @property
    def rank(self) -> int:
        return int(os.environ.get("RANK", 0)) if self.ranks > 1 else 0

    def spec(self) -> RunSpec:
        return msgspec.structs.replace(super().spec(), rank=self.rank, ranks=self.ranks, record=self.record)
