"""The answers to the dashboard's requests, apart from HTTP."""

import hashlib
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rollmq._monitor import live_run
from rollmq._monitor.curves import Curve
from rollmq._monitor.run_search import find_runs
from rollmq._monitor.thinning import smoothed, thinned
from rollmq._monitor.watched_run import FileCache, WatchedRun, as_text, stamp
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.run_file_names import EVENTS

log = logging.getLogger("rollmq")

STATE_POINTS = 300
MOST_POINTS, FEWEST_POINTS, CHART_POINTS = 1000, 100, 8000  # of a curve, and of all the curves of a chart
_NO_POINTS = np.empty((0, 2))
_NO_DIFFERENCE = ("run", "wait", "connect_timeout", "tensorboard", "wandb", "mlflow", "checkpoint_seconds")


class DashboardData:
    def __init__(self, folders: Sequence[Path], address: dict[str, Any]) -> None:
        """Without folders, the runs are those that live at the `address`."""
        self._folders, self._address = folders, address
        self._title = ", ".join(Path(path).name for path in dict.fromkeys(map(os.path.abspath, folders)))
        self._runs: dict[str, WatchedRun] = {}
        self._names: dict[str, str] = {}
        self._notices: list[str] = []
        self._sweeps, self._searching, self._search_at = FileCache(), threading.Lock(), 0.0
        self._search()

    def _search(self) -> dict[str, WatchedRun]:
        with self._searching:
            if (started := time.monotonic()) >= self._search_at:
                found, notices = find_runs(self._folders)
                if "run" in self._address and len(found) > 1:
                    notices.append("--run has no effect, because there are several runs. Each folder names its own.")
                for notice in notices:
                    if notice not in self._notices:
                        log.warning("%s", notice)
                ids = {_id_of(folder): folder for folder in found}
                self._names = self._names | {key: found[folder] for key, folder in ids.items()}
                self._runs = {
                    key: self._runs.get(key) or WatchedRun(folder, self._sweeps) for key, folder in ids.items()
                }
                self._notices, self._search_at = notices, started + 20 * (time.monotonic() - started)
            return self._runs

    def _statuses(self, run: WatchedRun | None) -> dict[str, Any]:
        address = {key: value for key, value in self._address.items() if key != "run" or len(self._runs) < 2}
        return live_run.read_status(run.folder if run else None, address)

    def _answers(self, run: WatchedRun) -> bool:
        try:
            return bool(self._statuses(run))
        except UsageError:  # such as for a password that is missing, which tells nothing of the learner
            raise
        except Error:
            return False

    def overview(self) -> dict[str, Any]:
        """A row for each run."""
        runs, rows = self._search(), []
        notices, differences = list(self._notices), _differences(runs)
        for key, run in runs.items():
            run.release_unused_curves()
            own = {"id": key, "name": self._names[key], "differences": differences[key]}
            rows.append(own | run.summary(partial(self._answers, run)))
        if not self._folders:
            try:
                rows = [_row_of_status(name, status) for name, status in self._statuses(None).items()]
            except Error as error:
                notices.append(str(error))
        return {"title": self._title, "now": time.time(), "notices": notices, "runs": rows}

    def details(self, key: str, events_stamp: str) -> dict[str, Any]:
        """One run's fleet and settings, and its events unless the page has those."""
        found: dict[str, Any] = {"status": None, "settings": {}, "events_stamp": "", "problems": []}

        def of_folder(run: WatchedRun) -> list[Any]:
            found["events_stamp"] = stamp(run.folder / EVENTS)
            return [
                lambda: {"settings": {name: as_text(value) for name, value in run.settings().items()}},
                lambda: {"events": run.events()} if found["events_stamp"] != events_stamp else {},
                lambda: {"status": self._live_status(run)},
            ]

        run = self._runs.get(key)
        in_redis = [] if self._folders else [lambda: {"status": self._status_by_id(key)}]
        for part in of_folder(run) if run else in_redis:
            try:
                found |= part()
            except Error as error:
                found["problems"].append(str(error))
        return found

    def _live_status(self, run: WatchedRun) -> dict[str, Any] | None:
        """Another run may have taken the name of one that has ended."""
        if run.summary(partial(self._answers, run))["state"] not in ("running", "starting"):
            return None
        try:
            return next(iter(self._statuses(run).values()))
        except live_run.NotRunning:  # its state says otherwise
            raise Error(
                "The learner gives no status at present, so its workers are not shown. "
                "It may be paused, or its Redis may be out of reach."
            ) from None

    def _status_by_id(self, key: str) -> dict[str, Any] | None:
        return next((status for name, status in self._statuses(None).items() if _id_of(name) == key), None)

    def curves(
        self, keys: Sequence[str], metrics: Sequence[str], start: float, stop: float, smoothing: int
    ) -> dict[str, Any]:
        """Those metrics of those runs, and the names of all that they have. `smoothing` counts iterations."""
        runs = {key: run for key in keys if (run := self._runs.get(key))}
        points = min(max(CHART_POINTS // max(len(runs), 1), FEWEST_POINTS), MOST_POINTS)
        names: dict[str, None] = {}
        found: dict[str, dict[str, Any]] = {metric: {} for metric in metrics}
        problems, end = [], 0.0
        for key, run in runs.items():
            try:
                with run.curves() as (curves, nulls, damage):
                    problems += [damage] * bool(damage)
                    names |= dict.fromkeys(own := curves | nulls)
                    lines = max(map(len, curves.values()), default=1)
                    end = max([end, *(float(curve[-1, 0]) for curve in (*curves.values(), *nulls.values()))])
                    for metric in found.keys() & own.keys():
                        whole, null = curves.get(metric, _NO_POINTS), nulls.get(metric, _NO_POINTS)
                        if len(whole):  # a mean is null until it has something to average, which is no fault
                            null = null[null[:, 0] > whole[0, 0]]
                        shown = smoothed(whole, smoothing * len(whole) / lines) if smoothing > 1 else whole
                        found[metric][key] = {
                            "points": thinned(shown, points, start, stop).T.tolist(),
                            "nulls": thinned(null, FEWEST_POINTS, start, stop)[:, 0].tolist(),
                        }
                        if smoothing > 1 and len(runs) == 1:
                            found[metric][key]["raw"] = thinned(whole, points, start, stop).T.tolist()
            except Error as error:
                problems.append(str(error))
        return {"names": list(names), "end": end, "curves": found, "problems": problems}

    def state(self) -> dict[str, Any]:
        """The first run's status and all its curves, for programs."""
        found: dict[str, Any] = {"title": self._title, "runs": {}, "curves": {}, "notice": ""}
        run = next(iter(self._search().values()), None)
        notices = list(self._notices)
        try:
            if run:
                with run.curves() as (curves, _, damage):
                    found["curves"] = {name: _pairs(thinned(curve, STATE_POINTS)) for name, curve in curves.items()}
                    notices += [damage] * bool(damage)
            if run or not self._folders:
                found["runs"] = self._statuses(run)
        except Error as error:
            notices.append(str(error))
        return found | {"notice": " ".join(notices)}


def _id_of(name: Path | str) -> str:
    """The page names a run by this, so that no request can name a path."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def _pairs(curve: Curve) -> list[tuple[int, float]]:
    return [(int(steps), value) for steps, value in curve.tolist()]


def _row_of_status(name: str, status: dict[str, Any]) -> dict[str, Any]:
    shown = ("iteration", "steps", "mean_return", "share_done", "present_steps_per_second", "seconds_left")
    return {"id": _id_of(name), "name": name, "state": "running"} | {key: status.get(key) for key in shown}


def _differences(runs: dict[str, WatchedRun]) -> dict[str, str]:
    """For each run, those of its settings that tell it from the others."""
    settings: dict[str, dict[str, Any]] = {}
    for key, run in runs.items():
        try:
            settings[key] = run.settings()
        except Error:  # which its summary reports
            settings[key] = {}
    counts = Counter((name, repr(value)) for own in settings.values() for name, value in own.items())
    varying = {name for name, values in Counter(name for name, _ in counts).items() if values > 1}
    found = {}
    for key, own in settings.items():
        names = [name for name in own if name in varying and name not in _NO_DIFFERENCE]
        names.sort(key=lambda name: 2 * counts[name, repr(own[name])] > len(runs))  # what most runs share comes last
        found[key] = ", ".join(f"{name.removeprefix('set.')}={_brief(own[name])}" for name in names)
    return found


def _brief(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else as_text(value)
    text = Path(text).name if os.path.isabs(text) else text
    return text if len(text) <= 40 else f"{text[:39]}…"
