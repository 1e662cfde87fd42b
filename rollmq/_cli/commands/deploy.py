"""`rollmq deploy`: from one run's settings to a platform's file."""

import dataclasses
import json
import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollmq._cli.commands.deploy_checks import CONTAINER_PLATFORMS, check_deployable, has_whole_episodes
from rollmq._config.external import listeners_of
from rollmq._config.loading import gather, with_mode
from rollmq._config.per_command_settings import SET_BY_DEPLOY, DeploySettings
from rollmq._config.unused_settings import Facts, warn_of_unused
from rollmq.brokers.security import credentials
from rollmq.deploy import compose, kubernetes, ray, slurm
from rollmq.deploy.deployment_spec import DeploymentSpec
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.settings import TrainSettings, flag

PLATFORMS: dict[str, Any] = {"compose": compose, "kubernetes": kubernetes, "slurm": slurm, "ray": ray}
CUDA_WORKER_MEMORY = 4096  # MiB, as CUDA's libraries alone outgrow the usual limit
_SET_BY_PLATFORMS = (
    "run",
    "keys",
    "workers",
    "out",
    "redis",
    "listen",
    "rllink",
    "tls_cert",
    "tls_key",
    *SET_BY_DEPLOY,
)


def deploy(name: str, env: str | None, keywords: dict[str, Any]) -> list[str]:
    """Returns what to tell the user."""
    if not (platform := PLATFORMS.get(name)):
        raise UsageError(f"Unknown platform {name!r}. {suggest(name, PLATFORMS)}")
    given, contained = gather(DeploySettings, keywords), name in CONTAINER_PLATFORMS
    settings = DeploySettings(**_defaults(given) | with_mode(given))
    check_deployable(name, env, settings)
    warn_of_unused(settings, given, Facts(whole_episodes=has_whole_episodes(settings), containers=contained))
    file, keys = Path(settings.out or ".").expanduser() / platform.FILE, Path(settings.keys or "keys").expanduser()
    if keys.is_file():
        raise UsageError(f"`deploy` hands out every role's key. Give --keys their folder, such as {keys.parent}.")
    credentials.read(keys / "worker.key", "worker")

    def path_of(path: str) -> str:
        """Compose reads a path from the folder of its file."""
        return (
            os.path.relpath(Path(path).expanduser(), file.parent)
            if platform is compose
            else str(Path(path).expanduser())
        )

    deployment = _spec(env, settings, given, path_of)
    text = platform.render(deployment)
    try:
        if file.exists() and file.read_bytes() != text.encode():
            raise UsageError(f"{file} exists, and may hold your changes. Remove it, or choose another --out.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    except OSError as error:
        raise Error(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
    variables = deployment.secret_variables("learner")
    start = f"Export {' and '.join(variables)}, and start" if variables else "Start"
    return [f"# Wrote {file}. {start} it with:", *platform.steps(deployment, shlex.quote(str(file)))]


def _defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Those that depend on other settings."""
    defaults: dict[str, Any] = {"workers": max(DeploySettings.workers, given.get("ranks", 1))}
    if device := given.get("worker_device"):  # only the learner's image has torch
        defaults["worker_image"] = given.get("learner_image", DeploySettings.learner_image)
        if device != "cpu":
            defaults["worker_memory"] = CUDA_WORKER_MEMORY
    return defaults


def _spec(
    env: str | None, settings: DeploySettings, given: dict[str, Any], path_of: Callable[[str], str]
) -> DeploymentSpec:
    own = {field.name: field for field in dataclasses.fields(TrainSettings) if field.name not in _SET_BY_PLATFORMS}
    policy = [f"--policy={settings.policy}"] if settings.policy and settings.worker_device else []
    tls_files = {"tls-cert": settings.tls_cert, "tls-key": settings.tls_key}
    return DeploymentSpec(
        env=env,
        flags=tuple(word for key in own if key in given for word in _words(own[key], given[key])),
        worker_flags=(*_words(own["wrappers"], settings.wrappers), *policy),
        run=settings.run,
        keys=path_of(settings.keys or "keys"),
        redis=settings.redis,
        listeners=listeners_of(settings) if settings.external else {},
        tls_files={name: path_of(path) for name, path in tls_files.items() if path},
        ranks=settings.ranks,
        workers=settings.workers if env else 0,
        procs=settings.procs,
        memory=settings.worker_memory,
        threads=settings.threads,
        gpu=settings.device.startswith("cuda"),
        worker_gpu=(settings.worker_device or "").startswith("cuda"),
        worker_image=settings.worker_image,
        learner_image=settings.learner_image,
    )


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
