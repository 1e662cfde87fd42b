"""`rollmq eval`: plays whole episodes with a run's policy."""

from pathlib import Path
from typing import Any

from rollmq._api.evaluation import summary_of


def evaluate(folder: Path, env: str | None, keywords: dict[str, Any]) -> dict[str, Any]:
    return summary_of(folder.expanduser(), env, keywords)
