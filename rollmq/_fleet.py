"""The commands that join or look at a run from outside: `worker`, `gateway`, `broker`, `status` and `tasks`."""

import contextlib
import json
import logging
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollmq._gathering import gather
from rollmq._outside import open_doors
from rollmq._settings import Address, BrokerSettings, Fleet, GatewaySettings, WorkerSettings
from rollmq.brokers import broker, credentials
from rollmq.brokers.connection import RedisDown, reach, redact
from rollmq.brokers.control import FleetEnd, statuses
from rollmq.brokers.credentials import Credentials, Role
from rollmq.brokers.doors import is_loopback
from rollmq.schemas.errors import Error, Timeout, UsageError
from rollmq.schemas.jsonable import as_json
from rollmq.schemas.messages import NewTasks, Task
from rollmq.schemas.runs import LOCK
from rollmq.workers.launch import Launch, env_source, policy_source
from rollmq.workers.supervisor import Supervisor

log = logging.getLogger("rollmq")


def _access(settings: Address, role: Role) -> tuple[str, Credentials | None]:
    if not settings.redis:
        raise UsageError("Say where the run meets, with --redis redis://HOST:PORT.")
    keys = credentials.read(settings.keys, role) if settings.keys else None
    return credentials.login(settings.redis, keys), keys


def heartbeat(settings: Fleet) -> Callable[[], None]:
    """A function for a loop to call as often as it likes."""
    if not settings.heartbeat:
        return lambda: None
    path, due = Path(settings.heartbeat).expanduser().absolute(), 0.0
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise UsageError(f"Cannot write {path}. Give --heartbeat a file in a folder that exists.")

    def beat() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + 1
            with contextlib.suppress(OSError):
                path.touch()

    return beat


def run_workers(env: str, keywords: dict[str, Any]) -> None:
    settings = WorkerSettings(**gather(WorkerSettings, keywords))
    source, beat = env_source(env, as_json(settings.env_args, "--env-arg")), heartbeat(settings)
    url, keys = _access(settings, "worker")
    reach(url, settings.connect_timeout)
    policy = policy_source(settings.policy)
    launch = Launch(
        source,
        url,
        settings.run,
        settings.max_slots,
        wait=settings.wait,
        keys=keys,
        policy=policy,
        drain=settings.drain,
    )
    _keep_running(Supervisor(beat), launch, settings.procs)


def run_gateway(keywords: dict[str, Any]) -> None:
    settings = GatewaySettings(**gather(GatewaySettings, keywords))
    with contextlib.ExitStack() as stack:
        (url, keys), doors = _access(settings, "worker"), open_doors(settings, stack)
        reach(url, settings.connect_timeout)
        _keep_running(Supervisor(), Launch(None, url, settings.run, wait=settings.wait, doors=doors, keys=keys), 1)


def _keep_running(supervisor: Supervisor, launch: Launch, count: int) -> None:
    with contextlib.closing(supervisor):
        supervisor.add_workers(launch, count)
        while supervisor.alive:
            time.sleep(0.1)
        if supervisor.error:
            raise supervisor.error


def run_broker(keywords: dict[str, Any]) -> None:
    settings = BrokerSettings(**gather(BrokerSettings, keywords))
    (host, port), (url, keys) = broker.parse_bind(settings.bind), _access(settings, "broker")
    if not (keys or settings.insecure or is_loopback(host, "--bind")):
        raise UsageError(
            f"--bind {settings.bind} faces the network. Make keys with `rollmq keygen DIR` and add --keys, or, on a "
            "network that you trust, add --insecure."
        )
    if settings.advertise and not (port and broker.parse_bind(settings.advertise, "--advertise")[1]):
        raise UsageError("--advertise needs fixed ports. Give it and --bind a port other than 0.")
    reach(url, settings.connect_timeout)
    broker.serve(url, settings.run, settings.bind, settings.advertise or "", keys)


def _locate(kind: type, folder: Path | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """A live run's folder knows its address, apart from a password."""
    given = gather(kind, keywords)
    if folder:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder. Give the one that is --out in training.")
        try:
            given = json.loads((folder / LOCK).read_bytes()) | given
        except (OSError, ValueError):
            raise Error(f"No learner is running in {folder}.") from None
        if "***" in given["redis"]:
            raise UsageError("The run's Redis has a password, which its folder does not keep. Add --redis URL.")
    elif "redis" not in given:
        raise UsageError("Name the run's folder, or its Redis with --redis URL.")
    return given


def status(folder: Path | None, keywords: dict[str, Any]) -> dict[str, Any]:
    given = _locate(Address, folder, keywords)
    url, _ = _access(Address(**given), "learner")
    try:
        reach(url, given.get("connect_timeout", 0))
    except Timeout:
        if folder and "redis" not in keywords:
            raise Error(f"No learner is running in {folder}.") from None
        raise
    if not (found := statuses(url, given.get("run"))):
        which = f"{given['run']!r} " if "run" in given else ""
        raise Error(f"No learner is running {which}at {redact(given['redis'])}.")
    return found


def send_tasks(tasks: tuple[Task, ...], folder: Path | None, keywords: dict[str, Any]) -> int:
    """Returns the first iteration that has the new tasks, once it has ended."""
    settings = Fleet(**_locate(Fleet, folder, keywords))
    message, deadline = NewTasks(secrets.token_hex(8), tasks), time.monotonic() + settings.wait
    found = status(folder, {"redis": settings.redis, "run": settings.run, "keys": settings.keys})[settings.run]
    if "iteration" not in found:
        raise Error("That run's learner is a Sampler, whose program publishes its own tasks.")
    if found["ranks"] > 1:
        raise Error("That run has several ranks, whose tasks come from --tasks or from their program alone.")
    log.info("Waiting for an iteration with the new tasks to end")
    with contextlib.closing(FleetEnd(url := _access(settings, "learner")[0], settings.run)) as control:
        while time.monotonic() < deadline:
            with contextlib.suppress(RedisDown):
                if verdict := statuses(url, settings.run).get(settings.run, {}).get("tasks", {}).get(message.request):
                    if "error" in verdict:
                        raise Error(f"The run keeps its old tasks. {verdict['error']}")
                    return verdict["iteration"]
                if not control.report(message):
                    break
            time.sleep(0.2)
    raise Timeout(
        "The run ended, or its iteration outlasted --wait, before it confirmed the tasks. See its tasks.jsonl."
    )
