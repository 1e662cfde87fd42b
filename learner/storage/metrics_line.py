"""Keeps a line of metrics small, however many tasks or slots a run has."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MAX_LISTED = 1000  # values of one metric, such as a return for each task
_FIGURES: dict[str, Callable[..., Any]] = {"min": np.min, "median": np.median, "mean": np.mean, "max": np.max}


def bounded(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """As they are stored and tracked, with a summary in place of each long list."""
    line = dict(metrics)
    for name, value in metrics.items():
        if isinstance(value, dict):
            line[name] = bounded(value)
        elif isinstance(value, list) and len(value) > MAX_LISTED:
            known = [number for number in value if not math.isnan(number)]
            line[name] = {"count": len(known)} | {key: float(of(known or [math.nan])) for key, of in _FIGURES.items()}
    return line
