"""Starts a sampler, with whatever it needs on this machine: Redis, a broker, workers and a gateway."""

import contextlib
import dataclasses
import os
import re
import secrets
import weakref
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rollmq._config.external import open_listeners, spaces_source
from rollmq._config.loading import check_env
from rollmq._config.saved import code_name, importable_name
from rollmq.brokers.control.redis_connection import reach
from rollmq.brokers.data.step_link import StepLink
from rollmq.brokers.security import credentials
from rollmq.brokers.security.credentials import Credentials
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.collection.collector import ThreadCollector
from rollmq.learner.collection.collector_thread import CollectorThread, ServedRun
from rollmq.learner.collection.control_link import Endpoint
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.fleet.membership import LearnerIdentity
from rollmq.learner.collection.snapshot import SamplerProgress, initial_snapshot
from rollmq.learner.export.serialiser import PolicySerialiser
from rollmq.learner.recovery.crash_folder import CrashFolder
from rollmq.learner.stepping.stepper import Stepper
from rollmq.schemas.env_arguments import left_out
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.fingerprint import Fingerprint
from rollmq.schemas.settings import SamplingSettings, TrainSettings
from rollmq.schemas.spaces.description import EnvSpaces
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces
from rollmq.schemas.wire.run_spec import RunSpec, evaluation_run
from rollmq.schemas.wire.wrapper_calls import with_absolute_paths, wrapper_words
from rollmq.workers.inference.loading import load_network
from rollmq.workers.supervision.launch_spec import EnvSource, GatewayPorts, Launch, env_source, policy_source
from rollmq.workers.supervision.liveness_file import liveness_probe
from rollmq.workers.supervision.process_tree import allowed_cpus
from rollmq.workers.supervision.supervisor import Supervisor
from rollmq.workers.user_code.fingerprinting import learner_fingerprint

if TYPE_CHECKING:
    from rollmq.learner.storage.checkpoint import TrainingState  # the slim install has no safetensors


class StartedSampler:
    """It stops all that it has started when it is closed, when it is collected, or when the program ends."""

    sampler: BatchSampler
    evaluation_sampler: BatchSampler | None = None
    stepper: Stepper | None = None  # for a run whose caller chooses the actions
    endpoint: Endpoint
    gateway_addresses: tuple[str, ...] = ()

    def __init__(
        self,
        env: Any,
        settings: SamplingSettings,
        *,
        make_policy: Any = None,
        policy_args: dict[str, Any] | None = None,
        resumed: "TrainingState | None" = None,
        video: str = "",
        evaluation: SamplingSettings | None = None,
        folder: Path | None = None,
    ) -> None:
        """`make_policy` builds the user's own module, with the encoded `policy_args`, for workers that run torch.

        With `evaluation`, the same workers serve a second sampler, which has envs of its own. Crash files go to the
        run's `folder`, if it has one.
        """
        stack = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _close_in, os.getpid(), stack)
        try:
            self._start(stack, env, settings, make_policy, policy_args, resumed, video, evaluation, folder)
        except BaseException:
            self._finalizer()
            raise

    def _start(
        self,
        stack: contextlib.ExitStack,
        env: Any,
        settings: SamplingSettings,
        make_policy: Any,
        policy_args: dict[str, Any] | None,
        resumed: "TrainingState | None",
        video: str,
        evaluation: SamplingSettings | None,
        folder: Path | None,
    ) -> None:
        spec = settings.spec()
        check_env(env, settings)
        make_policy = make_policy if spec.worker_device else None
        local_workers = _local_workers(settings, spec) if env is not None else 0
        source = None
        if local_workers:
            source = msgspec.structs.replace(env_source(env, settings.env_args, spec.wrappers), video=video)
        policy = policy_source(make_policy if source else None)
        keys = credentials.read(settings.keys, "learner") if settings.keys else None
        heartbeat = liveness_probe(settings.heartbeat)
        progress = resumed.progress if resumed else SamplerProgress(initial_snapshot(spec))
        spaces = resumed.spaces if resumed else None
        spaces_env, ports = _open_gateway(stack, settings, spec, spaces) if settings.external else (None, None)

        supervisor = stack.enter_context(contextlib.closing(Supervisor())) if source or ports else None
        self.endpoint = endpoint = _reach_redis(settings, spec, keys, supervisor)
        learner = LearnerIdentity(secrets.token_hex(8), _env_id(env), local_workers, fingerprint_of(env, settings))
        worker = endpoint.command("worker", *_worker_arguments(env, spec, make_policy))
        commands = {"worker": worker, "broker": endpoint.command("broker")}
        run = ServedRun(Coordinator(learner, settings, progress, spaces), endpoint, commands)
        beside = _evaluation_beside(run, evaluation, commands) if evaluation else None
        for served in filter(None, (run, beside)):
            served.coordinator.failures.crashes.save = CrashFolder(importable_name(env), folder, served is beside).save
        thread = CollectorThread(run, beside, heartbeat)
        stack.callback(thread.close)

        def sampler_of(served: ServedRun, start: SamplerProgress) -> BatchSampler:
            collector = ThreadCollector(served, thread, health=lambda: supervisor.error if supervisor else None)
            serialiser = PolicySerialiser(served.coordinator.settings, load_network, policy_args)
            return BatchSampler(collector, start, serialiser)

        self.sampler = sampler_of(run, progress)
        if beside:
            self.evaluation_sampler = sampler_of(beside, SamplerProgress(initial_snapshot(beside.coordinator.spec)))

        own_address = supervisor.private_address if supervisor and spec.stepped else ""
        if spec.stepped:
            link = stack.enter_context(contextlib.closing(StepLink(own_address, keys)))
            self.stepper = Stepper(self.sampler.collector, link)

        if supervisor:
            launch = partial(Launch, redis=endpoint.login, run=endpoint.run, parent=learner.incarnation, keys=keys)
            low_priority = settings.samples_ahead and not spec.stepped
            supervisor.add_workers(
                launch(env=source, policy=policy, low_priority=low_priority, learner_address=own_address), local_workers
            )
            if ports:
                supervisor.add_workers(launch(env=spaces_env, gateway_ports=ports), 1)
                self.gateway_addresses = ports.addresses
            if not own_address:
                supervisor.add_broker(endpoint.login, endpoint.run, relay=spec.stepped)

    def close(self) -> None:
        self.sampler.closed = True
        if self.stepper:
            self.stepper.closed = True
        self._finalizer()

    def __enter__(self) -> BatchSampler:
        return self.sampler

    def __exit__(self, *_: object) -> None:
        self.close()


def fingerprint_of(env: Any, settings: SamplingSettings) -> Fingerprint:
    own_code = [settings.algo, settings.policy] if isinstance(settings, TrainSettings) else []
    return learner_fingerprint(env, settings.spec().env_args, left_out(settings.env_args), own_code, settings.wrappers)


def _evaluation_beside(run: ServedRun, settings: SamplingSettings, commands: dict[str, str]) -> ServedRun:
    spec, learner = settings.spec(), run.coordinator.membership.learner
    learner = dataclasses.replace(learner, local_workers=min(learner.local_workers, len(spec.instances)))
    return ServedRun(
        Coordinator(learner, settings, SamplerProgress(initial_snapshot(spec)), None),
        dataclasses.replace(run.endpoint, run=evaluation_run(run.endpoint.run)),
        commands,
        purpose=f"the evaluation in {spec.slots} further envs (--eval-envs)",
    )


def _close_in(pid: int, stack: contextlib.ExitStack) -> None:
    if os.getpid() == pid:  # a fork's copy owns nothing
        stack.close()


def _local_workers(settings: SamplingSettings, spec: RunSpec) -> int:
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if spec.ranks > 1 else 1
    wanted = max(allowed_cpus() // ranks_here, 1) if settings.workers is None else settings.workers
    return min(wanted, len(spec.instances))


def _open_gateway(
    stack: contextlib.ExitStack, settings: SamplingSettings, spec: RunSpec, resumed_spaces: EnvSpaces | None
) -> tuple[EnvSource | None, GatewayPorts]:
    """The env from which the gateway is to read the spaces, if there is one, and its ports."""
    spaces_env, spaces = spaces_source(settings.spaces_from, spec, settings.env_args)
    if resumed_spaces and spaces and resumed_spaces != spaces:
        raise UsageError(f"--spaces-from has {format_spaces(spaces)}, but the run has {format_spaces(resumed_spaces)}.")
    return spaces_env, open_listeners(settings, stack, spaces)


def _reach_redis(
    settings: SamplingSettings, spec: RunSpec, keys: Credentials | None, supervisor: Supervisor | None
) -> Endpoint:
    """The user's Redis, or else a private one, once it answers."""
    if settings.redis:
        url, login = settings.redis, credentials.login(settings.redis, keys)
    else:
        assert supervisor
        url = login = supervisor.add_redis()
    try:
        reach(login, settings.connect_timeout, private=not settings.redis)
    except Error as error:
        raise ((supervisor and supervisor.error) or error) from None
    return Endpoint(url, login, f"{settings.run}/{spec.rank}" if spec.ranks > 1 else settings.run, keys)


def _worker_arguments(env: Any, spec: RunSpec, make_policy: Any) -> list[str]:
    """What a further worker's command line must name."""
    words = [code_name(env) if isinstance(env, str) else "ENV", *wrapper_words(with_absolute_paths(spec.wrappers))]
    if make_policy:
        words += ["--policy", code_name(make_policy) if isinstance(make_policy, str) else "FILE.py:FACTORY"]
    return words


def _env_id(env: Any) -> str:
    """Empty unless `env` is surely a whole Gymnasium id: a factory's name may differ from machine to machine."""
    name = env.rpartition(":")[2] if isinstance(env, str) else ""
    return name if re.search(r"-v\d+$", name) else ""
