"""How ENV names an FMU."""

from pathlib import Path
from typing import Any

PREFIX, SUFFIX = "fmu:", ".fmu"


def fmu_path(env: Any) -> Path | None:
    """The text alone decides, so that all machines agree. Without the suffix, `fmu` is a module of the user's."""
    if isinstance(env, str) and env.startswith(PREFIX) and env.lower().endswith(SUFFIX):
        return Path(env.removeprefix(PREFIX)).expanduser()
    return None
