"""`rollmq deploy`: from one run's settings to a platform's file."""

import dataclasses
import json
import logging
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from rollmq._config.loading import check_changes, convert, gather
from rollmq._config.per_command_settings import NOT_DEPLOYED, SET_BY_DEPLOY, DeploySettings
from rollmq._config.unused_settings import Facts, warn_of_unused
from rollmq._imports import import_late
from rollmq._monitor.metric_exporters import prometheus_address
from rollmq.brokers.security import credentials
from rollmq.deploy import compose, kubernetes, ray, slurm
from rollmq.deploy.deployment_spec import DeploymentSpec
from rollmq.learner.native import support
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.settings import TrainSettings, flag
from rollmq.schemas.wire.wrapper_calls import parse_wrapper
from rollmq.workers.envs.fmu.naming import PREFIX

log = logging.getLogger("rollmq")

PLATFORMS: dict[str, Any] = {"compose": compose, "kubernetes": kubernetes, "slurm": slurm, "ray": ray}
_SET_BY_PLATFORMS = ("run", "keys", "workers", "out", *SET_BY_DEPLOY)


def deploy(name: str, env: str, keywords: dict[str, Any]) -> list[str]:
    """Returns what to tell the user."""
    if not (platform := PLATFORMS.get(name)):
        raise UsageError(f"Unknown platform {name!r}. {suggest(name, PLATFORMS)}")
    given = gather(DeploySettings, keywords)
    contained = platform in (compose, kubernetes)
    settings = _checked(env, given, contained)
    whole_episodes = bool(settings.episodes_per_iteration) or settings.algo == "maml"
    warn_of_unused(settings, given, Facts(whole_episodes=whole_episodes, containers=contained))
    file, keys = Path(settings.out or ".").expanduser() / platform.FILE, Path(settings.keys or "keys").expanduser()
    if keys.is_file():
        raise UsageError(f"`deploy` hands out every role's key. Give --keys their folder, such as {keys.parent}.")
    credentials.read(keys / "worker.key", "worker")
    own = {field.name: field for field in dataclasses.fields(TrainSettings) if field.name not in _SET_BY_PLATFORMS}
    deployment = DeploymentSpec(
        env=env,
        wrappers=settings.wrappers,
        flags=tuple(word for key in own if key in given for word in _words(own[key], given[key])),
        run=settings.run,
        keys=os.path.relpath(keys, file.parent) if platform is compose else str(keys),
        workers=settings.workers,
        procs=settings.procs,
        memory=settings.worker_memory,
        threads=settings.threads,
        gpu=settings.device.startswith("cuda"),
        worker_image=settings.worker_image,
        learner_image=settings.learner_image,
    )
    text = platform.render(deployment)
    try:
        if file.exists() and file.read_bytes() != text.encode():
            raise UsageError(f"{file} exists, and may hold your changes. Remove it, or choose another --out.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")
    except OSError as error:
        raise Error(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
    return [f"# Wrote {file}. Start it with:", *platform.steps(deployment, shlex.quote(str(file)))]


def _checked(env: str, given: dict[str, Any], contained: bool) -> DeploySettings:
    settings = DeploySettings(**given)
    settings.spec()
    check_changes(settings)
    obstacle = support.obstacle_in_settings(settings)
    if isinstance(settings.algo, str) and "." not in settings.algo:  # the user's own code may exist only over there
        algorithm = import_late("rollmq._config.algorithm_lookup").find_algorithm(settings.algo)
        chosen = convert(algorithm.settings, settings.set, f"--set, for {settings.algo}: ")
        obstacle = obstacle or support.obstacle_in_recurrence(chosen.get("recurrent"))
    if obstacle and settings.engine == "native":
        raise support.refusal(obstacle)
    if settings.prometheus:
        prometheus_address(settings.prometheus, settings.insecure)
    if ":" not in env and env not in gymnasium.registry:
        log.warning("Gymnasium has no env %r here. Workers will fail unless theirs has", env)
    for name in NOT_DEPLOYED:
        if getattr(settings, name) != getattr(TrainSettings, name):
            raise UsageError(
                "`deploy` lays out one learner, a Redis and workers without torch. "
                f"Leave out --{name.replace('_', '-')}, and edit its file."
            )
    if not isinstance(settings.tasks, str | None):
        raise UsageError("`deploy` passes settings as flags. Save the tasks as JSON, and name that file.")
    sources = [parse_wrapper(text).source for text in settings.wrappers]
    for code in map(str, (env, settings.algo, settings.policy, settings.tasks, *sources)):
        if contained and code.removeprefix(PREFIX).startswith(("~", "..")):
            raise UsageError(f"{code} will not be there in a container. Give its path in the image, from /app.")
    return settings


def _words(field: dataclasses.Field, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        quoted = str if field.name == "agent_policies" else _json
        yield from (f"{flag(field)}={key}={quoted(item)}" for key, item in value.items())
    elif isinstance(value, bool):
        yield from [flag(field)] * value
    else:
        yield from (f"{flag(field)}={item}" for item in (value if isinstance(value, tuple) else [value]))


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), default=str)
