"""`rollmq.Steps`: what the `reset_envs` and `step_envs` of a batched simulator return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Steps:
    """The results of the sub-envs `ids`. Every other field has one entry for each id; a plain number stands for all."""

    ids: Any
    obs: Any
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    info: dict[str, Any] = field(default_factory=dict)
