"""A run in MLflow."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rollmq._monitor.trackers.destinations import SQLITE, absolute_uri, sqlite_file
from rollmq._monitor.trackers.messages import Point, Reply, Start, Status
from rollmq._monitor.trackers.names import Names

ID_TAG = "rollmq.id"
MAX_NAME, MAX_VALUE = 240, 6000  # MLflow takes names of 250 characters, and `Names` adds nine
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}


def allowed_name(name: str) -> str:
    """MLflow takes a name only if it is also a plain relative path."""
    parts = re.sub(r"[^/\w.\- :]", "_", name[:MAX_NAME]).split("/")
    return "/".join("_" if part in ("", ".") else re.sub(r"^\.\.", "__", part) for part in parts)[:MAX_NAME]


def parameters(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            found |= parameters(value, f"{prefix}{name}.")
        else:
            found[prefix + name] = (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE]
    return found


class MlflowRun:
    def __init__(self, start: Start, reply: Callable[[Reply], None]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        os.environ.update(MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true", MLFLOW_DISABLE_AGENT_HINT="true")
        theirs = os.environ.get("MLFLOW_TRACKING_URI")
        if theirs and absolute_uri(theirs).rstrip("/") != start.destination.rstrip("/"):
            os.environ.pop("MLFLOW_EXPERIMENT_ID", None)  # `mlflow.set_experiment` has set it for that other store
        import mlflow
        from mlflow.entities import Param, RunTag

        mlflow.set_tracking_uri(start.destination)
        with _alone_in(start.destination):
            self._client = client = mlflow.MlflowClient()
        earlier: Any = start.resumed and mlflow.search_runs(
            filter_string=f"tags.`{ID_TAG}` = '{start.id}'", search_all_experiments=True, output_format="list"
        )
        run = earlier[0] if earlier else client.create_run(_experiment_id(), None, {ID_TAG: start.id}, start.name)
        self._id, self._names = run.info.run_id, Names(allowed_name, reply)
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        if earlier:
            client.update_run(self._id, "RUNNING")
        # A parameter can never change, so what a resume has changed becomes a tag.
        old, now = run.data.params, parameters(start.settings)
        added = [Param(self._names[name], value) for name, value in now.items() if self._names[name] not in old]
        tags = [
            RunTag(tag, value)
            for name, value in now.items()
            if (tag := f"resumed.{self._names[name]}"[:250]) in run.data.tags
            or old.get(self._names[name], value) != value
        ]
        client.log_batch(self._id, params=added, tags=tags, synchronous=True)
        reply(Reply(notice=f"MLflow {'continues the' if earlier else 'tracks this in the new'} run {self._id}"))

    def log(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(self._names[name], value, int(point.seconds * 1000), point.steps)
            for point in points
            for name, value in point.values.items()
            if point.steps > self._last_steps.get(self._names[name], -1)  # or it is repeated after a crash
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def end(self, status: Status) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])


def _experiment_id() -> str:
    import mlflow

    if not (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
    return mlflow.set_experiment(name).experiment_id


@contextlib.contextmanager
def _alone_in(uri: str) -> Iterator[None]:
    """Two processes that make the tables of a new SQLite store at once leave it broken."""
    with contextlib.ExitStack() as stack:
        if uri.startswith(SQLITE):
            (folder := sqlite_file(uri).parent).mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
