"""Refuses a run that could not start on a platform, before it has waited in a queue to fail there."""

import contextlib
import ipaddress
import logging
import re

import gymnasium

from rollmq._config.external import check_listeners, listeners_of
from rollmq._config.loading import check_env, convert
from rollmq._config.per_command_settings import DeploySettings
from rollmq._imports import import_late
from rollmq._monitor.metric_exporters import prometheus_address
from rollmq.brokers.security.credentials import PASSWORD
from rollmq.brokers.security.listeners import is_loopback_ip, parse_address
from rollmq.learner.native import support
from rollmq.learner.training.trainer_config import check_equal_shares
from rollmq.schemas.errors import UsageError
from rollmq.schemas.wire.wrapper_calls import parse_wrapper
from rollmq.workers.envs.fmu.naming import PREFIX
from rollmq.workers.envs.godot import naming as godot

log = logging.getLogger("rollmq")

CONTAINER_PLATFORMS = ("compose", "kubernetes")
_REDIS_URL = re.compile(r"rediss?(?:\+sentinel|\+cluster)?://(?:(?P<login>.*)@)?(?P<hosts>[^/?@]+)(?:[/?].*)?")


def has_whole_episodes(settings: DeploySettings) -> bool:
    """As far as is known here, where the user's own algorithm may not exist."""
    return bool(settings.episodes_per_iteration) or settings.algo == "maml"


def check_deployable(platform: str, env: str | None, settings: DeploySettings) -> None:
    settings.spec()
    if env is None and settings.spaces_from is None:
        raise UsageError("Name the env, such as CartPole-v1, or give external simulators' spaces with --spaces-from.")
    check_env(env, settings)
    _check_training(settings)
    _check_code(platform, env, settings)
    _check_devices(platform, settings)
    if settings.external:
        _check_listeners(platform, settings)
    if settings.redis is not None:
        _check_redis(platform, settings.redis)
    if env and settings.workers % settings.ranks:
        raise UsageError(
            f"Each rank has workers of its own, so --workers ({settings.workers}) must be a multiple of --ranks "
            f"({settings.ranks})."
        )


def _check_training(settings: DeploySettings) -> None:
    obstacle = support.obstacle_in_settings(settings)
    if isinstance(settings.algo, str) and "." not in settings.algo:  # the user's own code may exist only over there
        algorithm = import_late("rollmq._config.algorithm_lookup").find_algorithm(settings.algo)
        chosen = convert(algorithm.settings, settings.set, f"--set, for {settings.algo}: ")
        obstacle = obstacle or support.obstacle_in_recurrence(chosen.get("recurrent"))
    if obstacle and settings.engine == "native":
        raise support.refusal(obstacle)
    if settings.ranks > 1:
        check_equal_shares(settings, has_whole_episodes(settings))
    if settings.prometheus:
        prometheus_address(settings.prometheus, settings.insecure)


def _check_code(platform: str, env: str | None, settings: DeploySettings) -> None:
    if env and ":" not in env and env not in gymnasium.registry:
        log.warning("Gymnasium has no env %r here. Workers will fail unless theirs has", env)
    data = {"tasks": settings.tasks, "eval_tasks": settings.eval_tasks, "spaces": settings.spaces_from}
    for name, value in data.items():
        if not isinstance(value, str | None):
            raise UsageError(f"`deploy` passes settings as flags. Save the {name} as JSON, and name that file.")
    sources = [parse_wrapper(text).source for text in settings.wrappers]
    for code in map(str, (env, settings.algo, settings.policy, settings.init_from, *data.values(), *sources)):
        path = code.removeprefix(PREFIX).removeprefix(godot.PREFIX)
        if platform in CONTAINER_PLATFORMS and path.startswith(("~", "..")):
            raise UsageError(f"{code} will not be there in a container. Give its path in the image, from /app.")


def _check_devices(platform: str, settings: DeploySettings) -> None:
    devices = {"--worker-device": settings.worker_device or ""}
    if platform != "ray" or settings.ranks > 1:  # Ray's driver is on a machine that the user chose
        devices["--device"] = settings.device
    for flag, device in devices.items():
        first_of_one = device == "cuda:0" and (flag == "--worker-device" or settings.ranks == 1)
        if device.startswith("cuda:") and not first_of_one:
            raise UsageError(f"Each part gets GPUs of its own, so {device} may not be among them. Give {flag} cuda.")


def _check_listeners(platform: str, settings: DeploySettings) -> None:
    ports = set()
    for name, address in listeners_of(settings).items():
        host, port = parse_address(address, f"--{name}")
        if not port or port in ports:
            raise UsageError(f"Clients must know where to connect. Give --{name} a fixed port of its own.")
        ports.add(port)
        if platform == "compose" and not _is_ip_address(host):
            raise UsageError(f"Compose publishes a port at an IP address. Give --{name} one, such as 0.0.0.0:{port}.")
    check_listeners(settings, lambda host: platform not in CONTAINER_PLATFORMS and _is_local(host))


def _check_redis(platform: str, url: str) -> None:
    """No message quotes the URL, which may hold a password."""
    if not (parts := _REDIS_URL.fullmatch(url)):
        raise UsageError(
            "--redis must be a URL that all parts can reach, such as rediss://HOST:PORT. Without it, the run gets a "
            "Redis of its own."
        )
    if (parts["login"] or "").partition(":")[2] or re.search(r"[?&](ssl_)?password=", url):
        raise UsageError(f"The file is to hold no secret. Take the password out of --redis, and put it in {PASSWORD}.")
    hosts = [re.sub(r":\d*$", "", address).strip("[]") for address in parts["hosts"].split(",")]
    if any(map(_is_local, hosts)):
        problem = "--redis names the loopback interface, so each part would look for Redis on its own machine"
        if platform in CONTAINER_PLATFORMS:
            raise UsageError(f"{problem}, which is its container. Give an address that containers reach.")
        log.warning("%s. That works only on a cluster of one node", problem)


def _is_local(host: str) -> bool:
    """By its text alone, because the cluster's names may be unknown here."""
    return is_loopback_ip(host) or host.lower() == "localhost"


def _is_ip_address(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return False
