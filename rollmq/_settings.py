"""Every setting, once. Flags, TOML keys and Python keywords are all made from these fields."""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollmq.schemas.errors import UsageError
from rollmq.schemas.jsonable import as_json
from rollmq.schemas.messages import DEFAULT_ADDRESS, Compression, RunSpec

Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
MAX_LAG = 64


def setting(default: Any, help: str, metavar: str = "N", flag: str = "", fixed: bool = True) -> Any:
    """A `fixed` setting shapes the result, so a resumed run must keep it."""
    metadata = {"help": help, "metavar": metavar, "flag": flag, "fixed": fixed}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Address:
    redis: str | None = setting(None, "A Redis to meet at. Without one, a run starts its own.", "URL", fixed=False)
    run: Annotated[str, Meta(min_length=1, max_length=200)] = setting(
        "default", "The run's name there.", "NAME", fixed=False
    )
    keys: str | None = setting(None, "This role's file from `rollmq keygen`, or their folder.", "FILE", fixed=False)
    connect_timeout: Seconds = setting(15.0, "How long to try to reach Redis at first.", "SECONDS", fixed=False)


@dataclass(frozen=True)
class Fleet(Address):
    wait: Seconds = setting(300.0, "How long to wait for a missing part of the run.", "SECONDS", fixed=False)
    env_args: dict[str, Any] = setting({}, "A keyword for the env; JSON values are parsed.", "KEY=VALUE", "env-arg")
    heartbeat: str | None = setting(None, "Touch this file every second, for a probe.", "FILE", fixed=False)


@dataclass(frozen=True)
class Sampling(Fleet):
    envs: Annotated[int, Meta(ge=1, le=1 << 20)] = setting(16, "Slots: how many envs run.")
    workers: Whole | None = setting(
        None, "Local worker processes; 0 waits for a fleet. Default: one per CPU.", fixed=False
    )
    seed: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] = setting(0, "Seeds the envs, the actions and the learner.")
    max_episode_steps: Count | None = setting(None, "End episodes as truncated after this many steps.")
    envs_per_instance: Count = setting(1, "Slots in one vector env or batched simulator.")
    env_concurrency: Literal["none", "threads", "processes"] = setting(
        "none", "Give each env its own thread or process.", "none|threads|processes", fixed=False
    )
    agent_policies: dict[str, str] = setting(
        {}, "Give matching agents a policy of their own.", "PATTERN=NAME", "agent-policy"
    )
    info_keys: tuple[str, ...] = setting((), "Keep this key of `info` as a column and a metric.", "KEY", "info-key")
    no_replay: bool = setting(False, "Never repeat steps to rebuild an env: for envs with side effects.", fixed=False)
    reseed_steps: Whole = setting(1000, "Seed the first reset after this many steps; it bounds a replay.")
    step_timeout: Seconds = setting(600.0, "The deadline of one build, reset or step.", "SECONDS", fixed=False)
    worker_timeout: Annotated[float, Meta(ge=1, le=1e9)] = setting(
        10.0, "The silence after which a worker loses its slots.", "SECONDS", fixed=False
    )
    compress: Compression = setting(
        "auto", "Compress rows on their way; auto is lz4 for images.", "auto|none|lz4|zstd", fixed=False
    )
    worker_device: str | None = setting(None, "Workers run the policy in torch there, and not as ONNX.", "cpu|cuda")

    def spec(self) -> RunSpec:
        from rollmq.schemas.rows import RESERVED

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
        for key in set(self.info_keys).intersection(RESERVED):
            raise UsageError(f"--info-key {key} is the name of one of the batch's own columns. Rename it in a wrapper.")
        return RunSpec(
            self.envs,
            self.envs_per_instance,
            self.seed,
            as_json(self.env_args, "--env-arg"),
            self.max_episode_steps,
            self.reseed_steps,
            self.step_timeout,
            self.env_concurrency,
            tuple(dict.fromkeys(self.info_keys)),
            self.agent_policies,
            compress=self.compress,
            worker_device=self.worker_device or "",
        )


@dataclass(frozen=True)
class Ports:
    listen: str | None = setting(None, f"Where clients connect. Default: {DEFAULT_ADDRESS}.", "HOST:PORT", fixed=False)
    rllink: str | None = setting(None, "A port for RLlink's clients.", "HOST:PORT", fixed=False)
    insecure: bool = setting(False, "Let a port that has no key or token face the network.", fixed=False)


@dataclass(frozen=True)
class Paced(Ports, Sampling):
    horizon: Count = setting(64, "Steps for each slot in an iteration.", "T")
    lag: Annotated[int, Meta(ge=0, le=MAX_LAG)] = setting(
        0, "Sample this many batches ahead of learning, repeatably.", "K"
    )
    stream: bool = setting(False, "Let envs run freely, and wait for none of them.")
    max_lag: Whole | None = setting(None, "In a stream, drop rows more than K versions old. Default: 4.", "K")
    external: bool = setting(False, "Take steps from simulators that connect as clients.")
    spaces_from: Any = setting(None, "Their spaces, where the run has no ENV.", "ENV|FILE.json", fixed=False)
    batch_steps: Count | None = setting(None, "Steps in an iteration, over all clients. Default: envs * horizon.")
    episode_timeout: Seconds = setting(
        300.0, "The silence after which a client's episode expires.", "SECONDS", fixed=False
    )

    @property
    def steps_per_batch(self) -> int:
        return self.batch_steps or self.envs * self.horizon

    def spec(self) -> RunSpec:
        spec = super().spec()
        slots, pause = 0 if self.spaces_from is not None else spec.slots, self.external and not self.stream
        return msgspec.structs.replace(spec, slots=slots, pause=pause, episode_timeout=self.episode_timeout)

    def __post_init__(self) -> None:
        for name in ("listen", "rllink", "spaces_from", "batch_steps"):
            if getattr(self, name) and not self.external:
                raise UsageError(f"--{name.replace('_', '-')} is for outside simulators. Add --external.")
        if self.external and self.worker_device:
            raise UsageError("Outside simulators get the policy as ONNX. Leave out --worker-device.")
        if self.external and self.lag:
            raise UsageError("Outside simulators follow no schedule. Leave out --lag, or pause them with --lag 0.")
        if self.lag and (self.stream or self.max_lag is not None):
            raise UsageError(
                "--lag follows a fixed schedule, and --stream, which --max-lag bounds, follows none. Choose one."
            )


@dataclass(frozen=True)
class SamplerSettings(Paced):
    policy: Any = setting(None, "With `worker_device`, builds your own torch module in the workers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy is not None and not self.worker_device:
            raise UsageError("`policy` is a factory for workers that have a `worker_device`. Give a module to publish.")


@dataclass(frozen=True)
class Iterating(Paced):
    steps: Count = setting(100_000, "Env steps in all, rounded up to whole iterations.", fixed=False)
    tasks: Any = setting(None, "A JSON list of tasks, a run's tasks.jsonl, or FILE.py:function.", "FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_lag is not None and not self.stream:
            raise UsageError("--max-lag bounds a stream. Add --stream, or use --lag for a fixed one.")
        if self.rllink and self.tasks is not None:
            raise UsageError("RLlink has no message for tasks. Leave out --tasks, or use --listen and rollmq.Client.")


@dataclass(frozen=True)
class SampleSettings(Iterating):
    policy: str | None = setting(None, "The run whose policy acts. Without one, actions are random.", "DIR")
    out: str | None = setting(None, "Write the rows to this folder, as Parquet.", "DIR")


@dataclass(frozen=True)
class TrainSettings(Iterating):
    algo: Any = setting("ppo", "ppo, a2c, impala, dqn, sac, maml, or a FILE.py of your own.", "NAME")
    set: dict[str, Any] = setting({}, "One of the algorithm's settings, such as lr=3e-4.", "KEY=VALUE")
    out: str | None = setting(None, "The run's folder. Default: a new one under runs/.", "DIR", fixed=False)
    resume: bool = setting(False, "Continue the run in --out, with its stored settings.", fixed=False)
    record: bool = setting(False, "Keep every batch, as Parquet, in the run's folder.", fixed=False)
    iterations: Count | None = setting(None, "Train this many iterations, in place of --steps.", fixed=False)
    episodes_per_iteration: Count | None = setting(None, "Make each batch this many whole episodes.")
    flush_every_iteration: bool = setting(False, "Start every batch with new episodes.")
    self_play: Count | None = setting(None, "Play against frozen copies, adding one every N iterations.")
    policy: Any = setting(None, "Builds your own torch module from the two spaces.", "FILE.py:FACTORY")
    device: str = setting("cpu", "The learner's torch device, such as cuda.", "DEVICE")
    threads: Annotated[int, Meta(ge=1, le=1024)] = setting(1, "The learner's torch threads.")
    checkpoint_seconds: Annotated[float, Meta(ge=0, le=1e9)] = setting(
        30.0, "Time between checkpoints.", "SECONDS", fixed=False
    )
    ranks: Count = setting(1, "The learner's processes. Under torchrun, the default is its number.")
    tensorboard: bool = setting(False, "Write TensorBoard's files into the run's folder.", fixed=False)
    prometheus: str | None = setting(None, "Serve Prometheus's metrics here.", "HOST:PORT", fixed=False)

    @property
    def rank(self) -> int:
        return int(os.environ.get("RANK", 0)) if self.ranks > 1 else 0

    def spec(self) -> RunSpec:
        return msgspec.structs.replace(super().spec(), rank=self.rank, ranks=self.ranks)


# What `deploy` cannot lay out, and what it sets itself.
NOT_DEPLOYED = ("redis", "external", "ranks", "worker_device")
SET_BY_DEPLOY = ("resume", "heartbeat", "connect_timeout")


@dataclass(frozen=True)
class DeploySettings(TrainSettings):
    out: str | None = setting(None, "The folder for the engine's file. Default: this one.", "DIR")
    keys: str | None = setting(None, "The folder from `rollmq keygen`. Default: keys.", "DIR")
    workers: Count = setting(2, "Containers, tasks or actors that run workers.")
    procs: Count = setting(1, "Worker processes in each.")
    worker_memory: Count = setting(1024, "A container's limit for each worker process.", "MIB")
    worker_image: str = setting("rollmq-worker", "The image of workers and the broker.", "NAME")
    learner_image: str = setting("rollmq-learner", "The learner's image.", "NAME")


@dataclass(frozen=True)
class EvalSettings(Sampling):
    episodes: Count = setting(20, "Whole episodes to play, spread evenly over the tasks.")
    tasks: Any = setting(None, "A JSON list of tasks, or FILE.py:function. Default: the run's last.", "FILE")
    adapt_steps: Whole = setting(0, "Gradient steps on each task first, each on 20 episodes.", "K")
    stochastic: bool = setting(False, "Sample actions, in place of taking the most likely.")
    opponent: str | None = setting(None, "The frozen policy of all agents but one.", "random|DIR")
    video: str | None = setting(None, "Film the episodes of slot 0.", "FILE.mp4|.gif")
    seed: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)] = setting(1_000_000, "Seeds the envs and the actions.")


@dataclass(frozen=True)
class WorkerSettings(Fleet):
    procs: Count = setting(1, "Worker processes.")
    max_slots: Count | None = setting(None, "The most slots that each process takes.")
    policy: str | None = setting(None, "Builds your own module, in a run with --worker-device.", "FILE.py:FACTORY")
    drain: Seconds = setting(20.0, "The time after SIGTERM in which to deliver the steps made.", "SECONDS")


@dataclass(frozen=True)
class BrokerSettings(Address):
    bind: str = setting(
        "127.0.0.1:0", "Workers connect here, the learner to the next port. 0 picks free ones.", "HOST:PORT"
    )
    advertise: str | None = setting(None, "How others reach --bind, as through NAT.", "HOST:PORT")
    insecure: bool = setting(False, "Face the network without --keys.")


@dataclass(frozen=True)
class DashboardSettings(Address):
    listen: str = setting("127.0.0.1:8050", "Where to serve.", "HOST:PORT")
    insecure: bool = setting(False, "Face the network without a token.")


@dataclass(frozen=True)
class GatewaySettings(Ports, Address):
    wait: Seconds = setting(300.0, "How long to wait for a learner.", "SECONDS")


@dataclass(frozen=True)
class ServeSettings:
    listen: str = setting("127.0.0.1:8000", "Where to serve.", "HOST:PORT")
    follow: bool = setting(False, "Take up each new policy that a live run saves.")
    seed: Whole | None = setting(None, "Seeds sampled actions.")


def flag(field: dataclasses.Field) -> str:
    return "--" + (field.metadata.get("flag") or field.name.replace("_", "-"))
