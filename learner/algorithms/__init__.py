"""An algorithm is a module with a `Settings` dataclass, an `optimiser`, an `update` and perhaps its own `network`."""

import importlib
from typing import Any

NAMES = ("ppo", "a2c", "maml")


def algorithm(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
