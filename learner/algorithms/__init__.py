"""An algorithm is a module with a `Settings` dataclass and an `update`. docs/algorithms.md has the optional parts."""

import importlib
from typing import Any

NAMES = ("ppo", "a2c", "impala", "dqn", "sac", "maml")


def algorithm(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
