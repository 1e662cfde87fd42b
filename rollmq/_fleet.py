"""The commands that join or look at a run from outside: `worker`, `gateway`, `broker`, `status` and `tasks`."""

import contextlib
import json
import logging
import secrets
import time
from pathlib import Path
from typing import Any

from rollmq._outside import open_doors
from rollmq._settings import Address, BrokerSettings, Fleet, GatewaySettings, WorkerSettings, gather
from rollmq.brokers import broker
from rollmq.brokers.connection import RedisDown, reach, redact
from rollmq.brokers.control import FleetEnd, statuses
from rollmq.schemas.errors import Error, Timeout, UsageError
from rollmq.schemas.jsonable import as_json
from rollmq.schemas.messages import NewTasks, Task
from rollmq.schemas.runs import LOCK
from rollmq.workers.launch import Launch, env_source
from rollmq.workers.supervisor import Supervisor

log = logging.getLogger("rollmq")


def _url(settings: Address) -> str:
    if not settings.redis:
        raise UsageError("Say where the run meets, with --redis redis://HOST:PORT.")
    return settings.redis


def run_workers(env: str, keywords: dict[str, Any]) -> None:
    settings = WorkerSettings(**gather(WorkerSettings, keywords))
    source = env_source(env, as_json(settings.env_args, "--env-arg"))
    reach(url := _url(settings), settings.connect_timeout)
    _keep_running(Launch(source, url, settings.run, settings.max_slots, wait=settings.wait), settings.procs)


def run_gateway(keywords: dict[str, Any]) -> None:
    settings = GatewaySettings(**gather(GatewaySettings, keywords))
    with contextlib.ExitStack() as stack:
        url, doors = _url(settings), open_doors(settings, stack)
        reach(url, settings.connect_timeout)
        _keep_running(Launch(None, url, settings.run, wait=settings.wait, doors=doors), 1)


def _keep_running(launch: Launch, count: int) -> None:
    with contextlib.closing(Supervisor()) as supervisor:
        supervisor.add_workers(launch, count)
        while supervisor.alive:
            time.sleep(0.1)
        if supervisor.error:
            raise supervisor.error


def run_broker(keywords: dict[str, Any]) -> None:
    settings = BrokerSettings(**gather(BrokerSettings, keywords))
    broker.parse_bind(settings.bind)
    reach(url := _url(settings), settings.connect_timeout)
    broker.serve(url, settings.run, settings.bind)


def _locate(kind: type, folder: Path | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """A live run's folder knows its address, apart from a password."""
    given = gather(kind, keywords)
    if folder:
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
    try:
        reach(given["redis"], given.get("connect_timeout", 0))
    except Timeout:
        if folder and "redis" not in keywords:
            raise Error(f"No learner is running in {folder}.") from None
        raise
    if not (found := statuses(given["redis"], given.get("run"))):
        which = f"{given['run']!r} " if "run" in given else ""
        raise Error(f"No learner is running {which}at {redact(given['redis'])}.")
    return found


def send_tasks(tasks: tuple[Task, ...], folder: Path | None, keywords: dict[str, Any]) -> int:
    """Returns the first iteration that has the new tasks, once it has ended."""
    settings = Fleet(**_locate(Fleet, folder, keywords))
    message, deadline = NewTasks(secrets.token_hex(8), tasks), time.monotonic() + settings.wait
    if "iteration" not in status(folder, {"redis": settings.redis, "run": settings.run})[settings.run]:
        raise Error("That run's learner is a Sampler, whose program publishes its own tasks.")
    log.info("Waiting for an iteration with the new tasks to end")
    with contextlib.closing(FleetEnd(url := _url(settings), settings.run)) as control:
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
