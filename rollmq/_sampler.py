"""A sampler together with the local processes that it needs."""

import contextlib
import os
import re
import secrets
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import msgspec

from rollmq._fleet import heartbeat
from rollmq._gathering import gather, with_mode
from rollmq._outside import open_doors, spaces_source
from rollmq._settings import EvalSettings, Paced, SamplerSettings, Sampling
from rollmq._stored import code_name
from rollmq.brokers import credentials
from rollmq.brokers.connection import reach
from rollmq.learner.collector import Collector, Venue
from rollmq.learner.coordinator import Coordinator, Rules
from rollmq.learner.ledger import first_border
from rollmq.learner.sampler import DEFAULT_MAX_LAG, BaseSampler, Pace, Progress
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.spaces import show
from rollmq.workers.launch import Launch, env_source, policy_source
from rollmq.workers.processes import allowed_cpus
from rollmq.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from rollmq.learner.checkpoint import State  # the slim install has no safetensors

_ONE_PROCESS = (
    "A Sampler stays in the process that made it, and has workers of its own. Give a DataLoader num_workers=0."
)


class Sampler(BaseSampler):
    """Batches for a learner of your own. It takes the sampling flags as keywords; use it in a `with` block.

    Without `env` it starts no worker, and waits for the fleet at `redis`.
    """

    def __init__(self, env: Any = None, **settings: Any) -> None:
        given = with_mode(gather(SamplerSettings, settings))
        if "policy" not in settings and not given.get("worker_device"):
            given.pop("policy", None)  # a training run's config has one for its learner
        self._start(env, SamplerSettings(**given), given.get("policy"))
        if self._collector.coordinator.rules.local_workers or not self._spec.slots:
            with self._closing_on_error():
                _ = self._spaces  # so that a bad env is reported here

    @classmethod
    def _open(cls, env: Any, settings: Sampling, make_policy: Any = None, resumed: "State | None" = None) -> Self:
        sampler = cls.__new__(cls)
        sampler._start(env, settings, make_policy, resumed)
        return sampler

    def _start(self, env: Any, settings: Sampling, make_policy: Any, resumed: "State | None" = None) -> None:
        spec, incarnation = settings.spec(), secrets.token_hex(8)
        outside = settings if isinstance(settings, Paced) and settings.external else None
        check_env(env, settings)
        cpus = max(allowed_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1) if spec.ranks > 1 else 1), 1)
        workers = min(cpus if settings.workers is None else settings.workers, len(spec.instances))
        source = env_source(env) if env is not None and workers else None
        if source and isinstance(settings, EvalSettings) and settings.video:
            source = msgspec.structs.replace(source, video=settings.video)
        policy = policy_source(make_policy if source and spec.worker_device else None)
        progress, spaces = (resumed.progress, resumed.spaces) if resumed else (Progress(first_border(spec)), None)
        keys, beat = credentials.read(settings.keys, "learner") if settings.keys else None, heartbeat(settings)
        run = f"{settings.run}/{spec.rank}" if spec.ranks > 1 else settings.run
        stack, self._pid = contextlib.ExitStack(), os.getpid()
        self._finalizer = weakref.finalize(self, _close_in, self._pid, stack)
        with self._closing_on_error():
            if outside:
                model, stated = spaces_source(outside.spaces_from, spec)
                if spaces and stated and spaces != stated:
                    raise UsageError(f"--spaces-from has {show(stated)}, but the run has {show(spaces)}.")
                self._doors = open_doors(outside, stack, stated)
            supervisor = stack.enter_context(contextlib.closing(Supervisor())) if source or outside else None
            self._venue = Venue(settings.redis or supervisor.add_redis(), run, keys)  # type: ignore[union-attr]
            url = credentials.login(settings.redis, keys) if settings.redis else self._venue.url
            _reach(url, settings, supervisor)
            local = workers if source else 0
            rules = Rules(_env_id(env), local, settings.worker_timeout, not settings.no_replay, bool(outside))
            coordinator = Coordinator(incarnation, spec, rules, progress.border, spaces)
            words = [code_name(env) if isinstance(env, str) else "ENV"]
            if make_policy and spec.worker_device:
                words += ["--policy", code_name(make_policy) if isinstance(make_policy, str) else "FILE.py:FACTORY"]
            collector = Collector(coordinator, url, self._venue, words, settings.wait)
            collector.heartbeat = beat
            stack.callback(collector.close)
            super().__init__(collector, progress, pace_of(settings))
            if supervisor:
                collector.health = lambda: supervisor.error
                overlaps = bool(self._pace.lag or self._pace.stream)
                launch = Launch(source, url, run, parent=incarnation, yields=overlaps, keys=keys, policy=policy)
                supervisor.add_workers(launch, local)
                if outside:
                    supervisor.add_workers(Launch(model, url, run, parent=incarnation, doors=self._doors, keys=keys), 1)
                supervisor.add_broker(url, run)

    @property
    def address(self) -> str:
        """Where clients connect: `listen`, or without it `rllink`, with the port that was chosen for 0."""
        if not self._pace.external:
            raise UsageError("Only a Sampler with external=True has an address.")
        return self._doors.ports[0]

    @contextlib.contextmanager
    def _closing_on_error(self) -> Any:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Closes every env and stops the processes that this sampler started."""
        self._closed = True
        self._finalizer()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Batches of `envs * horizon` steps, as tensors, without end: `DataLoader(sampler, batch_size=None)`."""
        if os.getpid() != self._pid:
            raise UsageError(_ONE_PROCESS)
        while True:
            batches = self.collect(self._pace.batch_steps)
            yield (
                {name: b.to_torch() for name, b in batches.items()} if isinstance(batches, dict) else batches.to_torch()
            )

    def __reduce__(self) -> NoReturn:
        raise UsageError(_ONE_PROCESS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_in(pid: int, stack: contextlib.ExitStack) -> None:
    if os.getpid() == pid:  # a fork's copy owns nothing
        stack.close()


def check_env(env: Any, settings: Sampling) -> None:
    if getattr(settings, "spaces_from", None) is not None:
        if env is not None:
            raise UsageError(
                "The spaces are ENV's, whose workers run beside the clients. Leave out one of it and --spaces-from."
            )
    elif env is None and (settings.workers or not settings.redis):
        if getattr(settings, "external", False):
            raise UsageError("Say what outside simulators observe and do, with --spaces-from ENV or FILE.json.")
        raise UsageError("Name the env, such as CartPole-v1, or the --redis URL of a fleet that runs it.")


def pace_of(settings: Sampling) -> Pace:
    if not isinstance(settings, Paced):
        return Pace()
    max_lag = 0 if settings.spec().pause else DEFAULT_MAX_LAG if settings.max_lag is None else settings.max_lag
    return Pace(
        settings.lag, settings.stream or settings.external, max_lag, settings.steps_per_batch, settings.external
    )


def _reach(url: str, settings: Sampling, supervisor: Supervisor | None) -> None:
    try:
        reach(url, settings.connect_timeout, quiet=1.0 if settings.redis else 5.0)
    except Error as error:
        raise ((supervisor and supervisor.error) or error) from None


def _env_id(env: Any) -> str:
    """Empty unless `env` is surely a whole Gymnasium id: a factory's name may differ from machine to machine."""
    name = env.rpartition(":")[2] if isinstance(env, str) else ""
    return name if re.search(r"-v\d+$", name) else ""
