"""The observer of the training loop that feeds the trackers, and the id by which a resume finds its tracked run."""

import collections
import contextlib
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollmq._config.saved import read_settings
from rollmq._monitor.curves import scalars
from rollmq._monitor.trackers import messages
from rollmq._monitor.trackers.destinations import absolute_uri, without_secrets
from rollmq._monitor.trackers.link import Link
from rollmq._monitor.trackers.messages import TRACKING, Point, Start, Status
from rollmq.learner.storage.file_io import read_bytes, replace_file
from rollmq.schemas.errors import Error, check_format
from rollmq.schemas.run_file_names import METRICS
from rollmq.schemas.settings import TrainSettings

log = logging.getLogger("rollmq")

FORMAT = 1


@contextlib.contextmanager
def trackers(settings: TrainSettings, folder: Path, resumed: bool) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """They start with the first metrics, so that a run that fails to start leaves nothing behind."""
    tracking = _Tracking(settings, folder, read_id(folder) if resumed else None)
    status: Status = "stopped"  # by Ctrl-C, or by leaving the loop of `iterate`
    try:
        yield tracking.observe
        status = "finished"
    except Exception:
        status = "failed"
        raise
    finally:
        tracking.end(status)


def read_id(folder: Path) -> str | None:
    if not (path := folder / TRACKING).exists():
        return None
    try:
        stored = json.loads(read_bytes(path, 1 << 16))
        check_format(path, stored["format"], FORMAT)
        if not (stored["id"].isascii() and stored["id"].isalnum()):
            raise ValueError("its id is not made of letters and digits")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"{path} is damaged: {error!r}. Restore it, or remove it to start a new tracked run.") from None
    return stored["id"]


class _Tracking:
    def __init__(self, settings: TrainSettings, folder: Path, earlier_id: str | None) -> None:
        self._folder, self._name, self._earlier_id = folder.absolute(), str(folder), earlier_id
        self._destinations = {"wandb": settings.wandb, "mlflow": settings.mlflow and absolute_uri(settings.mlflow)}
        self._links: list[Link] = []
        self._started, self._steps, self._pid = False, 0, os.getpid()

    def observe(self, metrics: Mapping[str, Any]) -> None:
        if not self._started:
            self._started = True
            try:
                self._start()
            except (OSError, Error, msgspec.EncodeError, UnicodeError) as error:
                log.warning("The training goes on, but its tracking cannot start: %s", error)
        values = {name: float(value) for name, value in scalars(metrics).items()}
        point = Point(int(metrics["steps"]), time.time(), values)
        for link in self._links:
            link.send(point)
        self._steps = point.steps

    def _start(self) -> None:
        run_id = self._earlier_id or secrets.token_hex(8)
        if not self._earlier_id:
            replace_file(self._folder / TRACKING, json.dumps({"format": FORMAT, "id": run_id}).encode() + b"\n")
        settings = without_secrets(read_settings(self._folder))
        for tracker, destination in self._destinations.items():
            if destination:
                run = run_id, bool(self._earlier_id), str(self._folder), self._name
                self._links.append(Link(Start(tracker, destination, *run, settings, self._pid)))

    def end(self, status: Status) -> None:
        if os.getpid() != self._pid:  # a fork's copy owns nothing
            return
        if self._links and status != "finished":
            self._catch_up()
        with contextlib.ExitStack() as stack:
            for link in self._links:
                stack.callback(link.close)
                link.end(status)
            began, told = time.monotonic(), False
            while waiting := [link.title for link in self._links if link.exchange()]:
                if (waited := time.monotonic() - began) > messages.END_SECONDS:
                    break
                if waited > 2 and not told:
                    log.info("Waiting up to %d s for %s", messages.END_SECONDS, " and ".join(waiting))
                    told = True
                time.sleep(0.02)

    def _catch_up(self) -> None:
        """An interrupt may have come between an iteration's end and `observe`."""
        with contextlib.suppress(OSError, ValueError), (self._folder / METRICS).open("rb") as file:
            for last in map(json.loads, collections.deque(file, 1)):
                if last["steps"] > self._steps:
                    self.observe(last)
