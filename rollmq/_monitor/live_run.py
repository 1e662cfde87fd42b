"""Reaching a live run from another process, to read its status or to change its tasks."""

import contextlib
import json
import logging
import secrets
import time
from pathlib import Path
from typing import Any

from rollmq._config.loading import gather_asked
from rollmq._config.redis_access import redis_access
from rollmq._config.unused_settings import warn_of_unused
from rollmq.brokers.control.redis_connection import RedisDown, reach
from rollmq.brokers.control.redis_messaging import FleetControl, statuses
from rollmq.brokers.control.redis_url import redact
from rollmq.learner.events.run_state import read_state
from rollmq.schemas.errors import Error, Timeout, UsageError
from rollmq.schemas.run_file_names import LOCK
from rollmq.schemas.settings import ConnectionSettings, FleetSettings
from rollmq.schemas.wire.messages import NewTasks
from rollmq.schemas.wire.orders import Task

log = logging.getLogger("rollmq")

_ENDINGS = {"finished": "finished", "stopped": "was stopped", "failed": "failed", "killed": "was last seen"}


class NotRunning(Error):
    """No learner gives a status there."""


def address_given(kind: type, folder: Path | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """The settings of a command that reaches a live run, after any warnings about them."""
    given, asked = gather_asked(kind, keywords)
    warn_of_unused(kind(**given), asked)
    with contextlib.suppress(Error):  # which is raised again where the address is needed
        own = _announced(folder) if folder else {}
        used = own | given
        if own and (used["run"] != own["run"] or _server(used["redis"]) != _server(own["redis"])):
            log.warning(
                "The run in %s is %r at %s, but --redis and --run win over a folder", folder, own["run"], own["redis"]
            )
    return given


def _server(url: str) -> str:
    """Without the login, the database's default and any options."""
    return url.partition("://")[2].rpartition("@")[2].partition("?")[0].removesuffix("/0").rstrip("/")


def _announced(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give the one that is --out in training.")
    try:
        return json.loads((folder / LOCK).read_bytes())
    except (OSError, ValueError):
        raise NotRunning(f"No learner is running in {folder}.") from None


def _locate(folder: Path | None, given: dict[str, Any]) -> dict[str, Any]:
    """A live run's folder knows its address, apart from a password."""
    if folder:
        given = _announced(folder) | given
        if "***" in given["redis"]:
            raise UsageError("The run's Redis has a password, which its folder does not keep. Add --redis URL.")
    elif "redis" not in given:
        raise UsageError("Name the run's folder, or its Redis with --redis URL.")
    return given


def status(folder: Path | None, keywords: dict[str, Any]) -> dict[str, Any]:
    """Of a run that has ended, the error says how."""
    try:
        return read_status(folder, address_given(ConnectionSettings, folder, keywords))
    except NotRunning as error:
        if not (folder and (state := read_state(folder)) and state.state in _ENDINGS):
            raise
        when, why = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(state.time)), state.reason.partition("\n")[0]
        raise NotRunning(f"{error} It {_ENDINGS[state.state]} at {when}, after {state.steps:,} steps. {why}") from None


def read_status(folder: Path | None, address: dict[str, Any]) -> dict[str, Any]:
    given = _locate(folder, address)
    url, _ = redis_access(ConnectionSettings(**given), "learner")
    try:
        reach(url, given.get("connect_timeout", 0))
    except Timeout:
        if folder and "redis" not in address:
            raise NotRunning(f"No learner is running in {folder}.") from None
        raise
    if not (found := statuses(url, given.get("run"))):
        which = f"{given['run']!r} " if "run" in given else ""
        raise NotRunning(f"No learner is running {which}at {redact(given['redis'])}.")
    return found


def send_tasks(tasks: tuple[Task, ...], folder: Path | None, keywords: dict[str, Any]) -> int:
    """Returns the first iteration that has the new tasks, once it has ended."""
    given = _locate(folder, address_given(FleetSettings, folder, keywords))
    settings = FleetSettings(**given)
    message, deadline = NewTasks(secrets.token_hex(8), tasks), time.monotonic() + settings.wait
    address = {name: given[name] for name in ("redis", "keys", "connect_timeout") if name in given}
    found = read_status(folder, address | {"run": settings.run})[settings.run]
    if "iteration" not in found:
        raise Error("That run's learner is a Sampler, whose program publishes its own tasks.")
    if found["ranks"] > 1:
        raise Error("That run has several ranks, whose tasks come from --tasks or from their program alone.")
    log.info("Waiting for an iteration with the new tasks to end")
    with contextlib.closing(FleetControl(url := redis_access(settings, "learner")[0], settings.run)) as control:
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
