"""The checks of `--wandb` and `--mlflow`, which import neither library, and the hiding of passwords."""

import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rollmq._imports import check_installed
from rollmq.brokers.control.redis_url import redact
from rollmq.brokers.system import refuse_on_windows
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import TrainSettings

SQLITE = "sqlite:///"
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_ADVICE = "Give a server, such as http://localhost:5000, or a local store, such as sqlite:///mlflow.db."
_REMOTE_URL = re.compile(r"\b(?!sqlite:|file:)\w+://\S+")
_SECRET_NAME = re.compile(r"(password|passwd|secret|token|(api|access|secret)_?key)$", re.I)


def without_secrets(value: Any) -> Any:
    """Hides the login of each URL, and the texts whose names say that they are secret."""
    if isinstance(value, dict):
        return {
            name: "***" if isinstance(item, str) and _SECRET_NAME.search(name) else without_secrets(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return _REMOTE_URL.sub(lambda url: redact(url[0]), value) if isinstance(value, str) else value


def absolute_uri(uri: str) -> str:
    """So that a resume from another directory finds a local store again."""
    for prefix in (SQLITE, "file://", "file:"):
        if uri.startswith(prefix):
            return prefix + str(Path(uri.removeprefix(prefix)).expanduser().absolute())
    return uri if ":" in uri or uri == "databricks" else str(Path(uri).expanduser().absolute())


def stored_uri(uri: str | None) -> str | None:
    return without_secrets(absolute_uri(uri)) if uri else None


def check_trackers(settings: TrainSettings) -> None:
    for flag, value in (("--wandb", settings.wandb), ("--mlflow", settings.mlflow)):
        if value == "" and not settings.resume:  # in a resume, that turns a stored one off
            raise UsageError(f"{flag} is empty. Give it a value, or leave it out.")
        if value:
            refuse_on_windows(flag, "Use --tensorboard, or run the learner on Linux or in WSL.")
    if settings.wandb and not settings.rank:
        _check_project(settings.wandb)
    if settings.mlflow and not settings.rank:
        _check_uri(settings.mlflow)


def _check_project(project: str) -> None:
    if len(project) > 128 or not project.strip() or re.search(r"[/\\#?%:]", project):
        raise UsageError(
            "--wandb takes a project's name, of up to 128 characters and without any of / \\ # ? % :. "
            "Name a team with the environment variable WANDB_ENTITY, and a server with WANDB_BASE_URL."
        )
    check_installed("wandb")


def _check_uri(uri: str) -> None:
    """No message repeats the URI, because nothing tells where the password of a malformed one is."""
    check_installed("mlflow")
    if "***@" in uri or "password=***" in uri:
        raise UsageError(
            "The run's MLflow URI has a login, which its folder does not keep. "
            "Add --mlflow URI, or --mlflow '' to go on without it."
        )
    scheme = re.split(r"[:+]", uri)[0] if ":" in uri or uri == "databricks" else "file"
    if scheme in _DATABASES:
        check_installed("sqlalchemy", "alembic")
    if scheme == "sqlite":
        _check_sqlite(uri)
    elif scheme == "file":
        if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
            raise UsageError(f"--mlflow has no scheme, so it names a folder, which MLflow no longer takes. {_ADVICE}")
    elif scheme in ("http", "https", *_DATABASES):
        if not _is_url(uri, needs_host=scheme not in _DATABASES):
            raise UsageError(f"--mlflow is not a valid URL. {_ADVICE} Percent-encode a password's special characters.")
    elif scheme != "databricks" and not metadata.entry_points(group="mlflow.tracking_store", name=scheme):
        raise UsageError(f"--mlflow does not begin with a scheme that MLflow knows. {_ADVICE}")


def _is_url(uri: str, needs_host: bool) -> bool:
    try:
        parts = urlsplit(uri)
        return bool(re.fullmatch(r"[\w+]+://\S+", uri) and (parts.hostname or not needs_host) and parts.port != 0)
    except ValueError:
        return False


def sqlite_file(uri: str) -> Path:
    return Path(absolute_uri(uri).removeprefix(SQLITE).partition("?")[0])


def _check_sqlite(uri: str) -> None:
    if not uri.startswith(SQLITE) or uri == f"{SQLITE}:memory:" or (file := sqlite_file(uri)).is_dir():
        raise UsageError(f"--mlflow names no file after {SQLITE}, with its three slashes. {_ADVICE}")
    nearest = next(path for path in (file, *file.parents) if os.path.exists(path))
    if not os.access(nearest, os.W_OK) or (nearest != file and not nearest.is_dir()):
        raise UsageError(f"Cannot write {file}. Choose another --mlflow.")
    if nearest == file:
        with file.open("rb") as opened:
            if opened.read(16) not in (b"", b"SQLite format 3\0"):
                raise UsageError(f"{file} is not an SQLite database. Choose another --mlflow.")
