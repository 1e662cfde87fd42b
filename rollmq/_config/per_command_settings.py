"""The settings that only one command, or only `rollmq.Sampler`, has. Those of a run are in schemas/settings.py."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import (
    DEFAULT_EVAL_EPISODES,
    DEFAULT_WAIT,
    LOOPBACK,
    ConnectionSettings,
    Count,
    Engine,
    EnvSettings,
    FleetSettings,
    ListenerSettings,
    RunSettings,
    SamplingSettings,
    Seconds,
    Seed,
    TlsSettings,
    TrainSettings,
    setting,
)
from rollmq.schemas.wire.orders import Whole
from rollmq.schemas.wire.run_spec import RunSpec


@dataclass(frozen=True)
class SamplerSettings(SamplingSettings):
    policy: Any = setting(None, "With `worker_device`, a function that builds your own torch module in the workers.")
    engine: Engine = setting("auto", "What workers run the policy with. auto takes native for a built-in MLP.")

    @property
    def module_engine(self) -> Engine:
        return self.engine

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy is not None and not self.worker_device:
            raise UsageError("`policy` is a factory for workers that have a `worker_device`. Give a module to publish.")
        if self.engine == "native" and (self.worker_device or self.external):
            raise UsageError('`engine="native"` goes with neither `worker_device` nor `external`. Leave it out.')


@dataclass(frozen=True)
class VectorSettings(SamplerSettings):
    """Those of `rollmq.VectorEnv` and `rollmq.SB3VecEnv`."""

    def __post_init__(self) -> None:
        if self.external or self.spaces_from is not None:
            raise UsageError("External simulators step by themselves, and a vector env's do not. Leave out `external`.")
        if self.envs_per_instance > 1 or self.agent_policies:
            raise UsageError(
                "Each env of a vector env is one Gymnasium env. Leave out `envs_per_instance` and `agent_policies`."
            )

    def spec(self) -> RunSpec:
        unused = {"info_keys": (), "episode_keys": (), "critic_only": (), "worker_device": ""}
        return replace(super().spec(), stepped=True, **unused)


@dataclass(frozen=True)
class SampleSettings(RunSettings):
    policy: str | None = setting(None, "The run whose policy acts. Without one, actions are random.", "DIR")
    out: str | None = setting(None, "Write the rows to this folder, as Parquet.", "DIR")


SET_BY_DEPLOY = ("resume", "heartbeat", "connect_timeout")


@dataclass(frozen=True)
class DeploySettings(TrainSettings):
    out: str | None = setting(None, "The folder to write the platform's file to. Default: this one.", "DIR")
    keys: str | None = setting(None, "The folder from `rollmq keygen`. Default: keys.", "DIR")
    redis: str | None = setting(None, "A Redis of your own. Without one, the file starts one.", "URL")
    ranks: Count = setting(1, "How many learner processes run, on one machine. Each has its share of --workers.")
    workers: Count = setting(2, "How many containers, tasks or actors run workers.")
    procs: Count = setting(1, "How many worker processes each of them runs.")
    worker_memory: Count = setting(1024, "A container's memory limit for each worker process.", "MIB")
    worker_image: str = setting("rollmq-worker", "The image of the workers and the broker.", "NAME")
    learner_image: str = setting("rollmq-learner", "The image of the learner.", "NAME")


EXTERNAL_SETTINGS: tuple[str, ...] = ("external", "spaces_from", "batch_steps", "listen", "rllink", "episode_timeout")
EXTERNAL_SETTINGS += ("pace_clients", "client_wait", "tls_cert", "tls_key")
NOT_SWEPT = ("ranks", *EXTERNAL_SETTINGS)


@dataclass(frozen=True)
class SweepSettings(TrainSettings):
    """Those of `train` are the base settings of every trial."""

    out: str | None = setting(None, "The sweep's folder.", "DIR", fixed=False)
    resume: bool = setting(False, "Continue the sweep in --out, with its stored settings.", fixed=False)
    seed: Seed = setting(0, "The seed of each trial's first run, and of the search.")
    workers: Whole | None = setting(
        None,
        "How many worker processes each trial starts here. With 0, wait for a fleet. Default: a share of the CPUs.",
    )
    space: str | None = setting(None, "The settings to search, each with its choices or its range.", "FILE.toml")
    trials: Count = setting(20, "How many combinations of settings to try in all.", fixed=False)
    parallel: Annotated[int, Meta(ge=1, le=256)] = setting(1, "How many trials run side by side.", fixed=False)
    seeds: Annotated[int, Meta(ge=1, le=1000)] = setting(1, "How many runs a trial has. Its score is their mean.")
    metric: str | None = setting(
        None, "The metric whose last value scores a run. Default: eval/mean_return, or else mean_return.", "NAME"
    )
    direction: Literal["max", "min"] = setting("max", "Whether the highest or the lowest score is best.", "max|min")
    prune: bool = setting(False, "Stop a trial that falls behind the median of the complete ones.")


@dataclass(frozen=True)
class EvalSettings(EnvSettings):
    episodes: Count = setting(
        DEFAULT_EVAL_EPISODES, "How many episodes to play. They are spread evenly over the tasks."
    )
    tasks: Any = setting(
        None, "The tasks: a JSON file with a list, or FILE.py:function. Default: the run's last tasks.", "FILE"
    )
    adapt_steps: Whole = setting(0, "First take this many gradient steps on each task, each on 20 episodes.", "K")
    stochastic: bool = setting(False, "Sample actions, in place of taking the most likely one.")
    opponent: str | None = setting(
        None, "The frozen policy that acts for all agents but one. past takes self-play's copies.", "random|past|DIR"
    )
    video: str | None = setting(None, "Record a video of the first env's episodes.", "FILE.mp4|.gif")
    seed: Seed = setting(1_000_000, "The seed of the envs and the actions.")

    def for_sampler(self) -> SamplingSettings:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(EnvSettings)}
        return dataclasses.replace(SamplingSettings(**values), recycle_steps=0 if self.video else self.recycle_steps)


@dataclass(frozen=True)
class WorkerSettings(FleetSettings):
    procs: Count = setting(1, "How many worker processes to start.")
    max_slots: Count | None = setting(None, "The most envs that each process takes.")
    policy: str | None = setting(
        None, "A function that builds your own torch module, for a run with --worker-device.", "FILE.py:FACTORY"
    )
    drain: Seconds = setting(20.0, "How long to go on after SIGTERM, to deliver the steps already made.", "SECONDS")


@dataclass(frozen=True)
class BrokerSettings(ConnectionSettings):
    bind: str = setting(
        LOOPBACK,
        "Workers connect to this address, and the learner to the next port. Port 0 picks two free ones.",
        "HOST:PORT",
    )
    advertise: str | None = setting(None, "The address at which others reach --bind, as through NAT.", "HOST:PORT")
    relay_port: Annotated[int, Meta(ge=1, le=65534)] | None = setting(
        None, "Open this port and the next for a vector env. Default: two free ones if --bind has port 0.", "PORT"
    )
    insecure: bool = setting(False, "Face the network without --keys.")


@dataclass(frozen=True)
class DashboardSettings(TlsSettings, ConnectionSettings):
    listen: str = setting("127.0.0.1:8050", "The address to serve the page at.", "HOST:PORT")
    insecure: bool = setting(False, "Face the network without a token, or without TLS.")


@dataclass(frozen=True)
class GatewaySettings(ListenerSettings, ConnectionSettings):
    wait: Seconds = setting(DEFAULT_WAIT, "How long to wait for a learner.", "SECONDS")


@dataclass(frozen=True)
class ServeSettings(TlsSettings):
    listen: str = setting("127.0.0.1:8000", "The address to serve the API at.", "HOST:PORT")
    insecure: bool = setting(False, "Face the network without a token, or without TLS.")
    follow: bool = setting(False, "Load each new policy that a live run saves.")
    seed: Whole | None = setting(None, "The seed of sampled actions.")
