"""What the dashboard knows of one run from its folder. A file is read again only when it has changed."""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rollmq._config.saved import read_settings
from rollmq._monitor.curves import Curve, Curves, last_line
from rollmq._monitor.run_search import is_starting
from rollmq._sweep import folder as sweep_folder
from rollmq.learner.events.event import Event
from rollmq.learner.events.event_file import read_events
from rollmq.learner.events.run_state import read_state
from rollmq.learner.storage.kept_policies import SCORE
from rollmq.schemas.errors import Error
from rollmq.schemas.run_file_names import BEST, EVENTS, METRICS, SETTINGS, WEIGHTS

T = TypeVar("T")

STALE_SECONDS = 15.0  # after which a speed is no longer the present one
UNUSED_SECONDS = 600.0  # after which a run's curves are dropped from memory


def stamp(path: Path) -> str:
    """It changes when the file does."""
    with contextlib.suppress(OSError):
        found = path.stat()
        return f"{found.st_mtime_ns}-{found.st_size}"
    return ""


class FileCache:
    def __init__(self) -> None:
        self._values: dict[Path, tuple[str, Any]] = {}

    def read(self, path: Path, reader: Callable[[Path], T]) -> T:
        """`reader` takes the file's folder."""
        if (known := self._values.get(path, (None, None)))[0] != (now := stamp(path)):
            known = self._values[path] = now, reader(path.parent)
        return known[1]


class WatchedRun:
    def __init__(self, folder: Path, sweeps: FileCache) -> None:
        """`sweeps` is shared, as all trials of a sweep are in one file."""
        self.folder, self._sweeps, self._files = folder, sweeps, FileCache()
        self._curves, self._used_at, self._turn = Curves(folder), 0.0, threading.Lock()

    @contextlib.contextmanager
    def curves(self) -> Iterator[tuple[dict[str, Curve], dict[str, Curve], str]]:
        """With their nulls, and a word on any lines that are damaged."""
        with self._turn:
            self._used_at = time.monotonic()
            yield self._curves.read(), self._curves.nulls, self._curves.damage

    def release_unused_curves(self) -> None:
        if self._used_at and time.monotonic() - self._used_at > UNUSED_SECONDS and not self._turn.locked():
            with self._turn:
                self._curves, self._used_at = Curves(self.folder), 0.0

    def events(self) -> list[Event]:
        return self._files.read(self.folder / EVENTS, read_events)

    def settings(self) -> dict[str, Any]:
        """Flat, with each hyperparameter as set.NAME."""
        return self._files.read(self.folder / SETTINGS, _flat_settings)

    def summary(self, answers: Callable[[], bool]) -> dict[str, Any]:
        """`answers` asks the run's Redis whether it lives. A file that cannot be read costs only its own part."""
        last = self._files.read(self.folder / METRICS, last_line)
        found: dict[str, Any] = {key: last.get(key) for key in ("iteration", "steps", "mean_return", "success_rate")}
        found |= {"state": "unknown", "reason": "", "problems": [], "metrics_stamp": stamp(self.folder / METRICS)}
        found["best_evaluation"] = self._files.read(self.folder / BEST / METRICS, last_line).get(SCORE)
        for part in (partial(self._target, last), partial(self._state, found, answers), partial(self._trial, found)):
            try:
                found.update(part())
            except (Error, OSError) as error:
                found["problems"].append(str(error))
        return found

    def _target(self, last: dict[str, float]) -> dict[str, Any]:
        settings = self.settings()
        name, count = ("iterations", "iteration") if settings.get("iterations") else ("steps", "steps")
        if not isinstance(target := settings.get(name), int) or target < 1:
            return {}
        return {"target": target, "target_unit": name, "share_done": min(last.get(count, 0) / target, 1.0)}

    def _state(self, known: dict[str, Any], answers: Callable[[], bool]) -> dict[str, Any]:
        try:
            state = read_state(self.folder)
        except Error as error:
            return {"reason": str(error)}
        if state:
            found = {key: getattr(state, key) for key in ("state", "reason", "time")}
            if state.state == "running" and time.time() - state.time > STALE_SECONDS:
                return found | {"reason": "Its learner has stopped reporting, and may be paused."}
            found |= {key: getattr(state, key) for key in ("present_steps_per_second", "seconds_left")}
            return found | ({"share_done": 1.0} if state.state == "finished" else {})
        if is_starting(self.folder):  # or it is run by a release that keeps no state
            if answers():
                return {"state": "running" if known["steps"] else "starting"}
            return {"reason": "Its learner does not answer. It was killed, or its Redis cannot be reached from here."}
        ended = {"time": os.path.getmtime(self.folder / METRICS)} if known["metrics_stamp"] else {}
        if (self.folder / WEIGHTS).exists():
            return ended | {"state": "kept", "reason": "The folder holds the policy of one iteration."}
        if known.get("share_done") == 1:
            return ended | {"state": "finished", "reason": f"It reached --{known['target_unit']} {known['target']:,}."}
        return ended | {"state": "ended", "reason": "It is from a release of rollmq that did not record why."}

    def _trial(self, known: dict[str, Any]) -> dict[str, Any]:
        """What a sweep says of this run, if it is one of a sweep's."""
        file = self.folder.parent.parent / sweep_folder.STATE
        named = re.fullmatch(r"trial-(\d+)-seed-\d+", self.folder.name)
        if not (named and file.exists() and (trial := self._sweeps.read(file, _trials).get(int(named[1])))):
            return {}
        if trial["state"] == "pruned" and known["state"] == "stopped":
            return {"trial": trial, "state": "pruned", "reason": trial["reason"]}
        if trial["state"] in ("pruned", "failed") and known["state"] == "finished":
            return {"trial": trial, "reason": f"{known['reason']} Its trial has no score. {trial['reason']}"}
        return {"trial": trial}


def _trials(folder: Path) -> dict[int, dict[str, Any]]:
    plan, trials = sweep_folder.read_sweep(folder)
    sign = 1 if plan.direction == "max" else -1
    return {
        one.number: {
            "state": one.state,
            "reason": one.reason,
            "score": one.score,
            "merit": None if one.score is None else sign * one.score,
        }
        for one in trials
    }


def _flat_settings(folder: Path) -> dict[str, Any]:
    if not (folder / SETTINGS).exists():
        return {}
    stored = read_settings(folder)
    hyperparameters = stored.pop("set") if isinstance(stored.get("set"), dict) else {}
    flat = stored | {f"set.{name}": value for name, value in hyperparameters.items()}
    return {name: flat[name] for name in sorted(flat, key=lambda name: (name not in ("algo", "env"), name))}


def as_text(value: Any) -> str:
    """A setting's value as the user would write it. JavaScript would round a large seed."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
