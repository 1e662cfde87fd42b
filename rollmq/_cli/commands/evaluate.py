"""`rollmq eval`: plays whole episodes with a run's policy."""

from pathlib import Path
from typing import Any

from rollmq._api.evaluation import policy_at, summary_of


def evaluate(folder: Path, env: str | None, keywords: dict[str, Any]) -> dict[str, Any]:
    return summary_of(policy_at(folder), env, keywords)
