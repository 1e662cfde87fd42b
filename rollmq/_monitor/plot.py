"""`rollmq plot`: learning curves of several runs. Those that differ only in their seed share a line and a band."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rollmq._config.saved import read_settings
from rollmq._monitor.curves import Curve, Curves
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.settings import TrainSettings

log = logging.getLogger("rollmq")

POINTS = 400
FEW_POINTS = 30  # up to which each is marked
FURTHER_DEFAULTS = ("eval/mean_return", "success_rate", "eval/success_rate")  # drawn if some run has them


def plot(folders: Sequence[Path], metrics: Sequence[str], out: Path) -> Path:
    if out.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"--out takes a file that ends in .png or .svg, not {out}.")
    readers = {folder: Curves(folder) for folder in folders}
    runs = {folder: reader.read() for folder, reader in readers.items()}
    for damage in filter(None, (reader.damage for reader in readers.values())):
        log.warning("%s", damage)
    groups = grouped({folder: read_settings(folder) for folder in runs})
    known = sorted({name for curves in runs.values() for name in curves})
    metrics = metrics or ["mean_return", *(name for name in FURTHER_DEFAULTS if name in known)]
    for metric in metrics:
        if metric not in known:
            raise UsageError(f"These runs have no {metric!r} so far. {suggest(metric, known) if known else ''}".strip())
        if lacking := [str(folder) for folder, curves in runs.items() if metric not in curves]:
            log.warning(
                "The plot of %s leaves out %s, where there is no such metric so far", metric, ", ".join(lacking)
            )
    # Names are the user's text, not formulas; and an SVG keeps them as text.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 1 + 3.5 * len(metrics)), layout="constrained")
        panels = figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
        for axes, metric in zip(panels, metrics, strict=True):
            lines = {}
            for index, (label, members) in enumerate(groups.items()):
                if curves := [runs[folder][metric] for folder in members if metric in runs[folder]]:
                    steps, mean, low, high = band(curves)
                    name = label + f" ({len(curves)} runs)" * (len(curves) > 1)
                    marker = "." if max(map(len, curves)) <= FEW_POINTS else ""
                    (lines[name],) = axes.plot(steps, mean, color=f"C{index}", marker=marker)
                    axes.fill_between(steps, low, high, color=f"C{index}", alpha=0.2, linewidth=0)
            axes.set(xlabel="env steps", ylabel=metric)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.tick_params(labelbottom=True)
            axes.legend(lines.values(), lines, frameon=False)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(out, dpi=120)
        except OSError as error:
            raise Error(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    return out


def grouped(settings: dict[Path, dict[str, Any]]) -> dict[str, list[Path]]:
    """Each group is named by its env and algorithm, and by the settings in which runs of those two differ."""
    fixed = [field.name for field in dataclasses.fields(TrainSettings) if field.metadata["fixed"]]
    names = [name for name in fixed if name not in ("seed", "set", "algo")]
    kinds = {folder: f"{_short(one['env'] or 'external')}, {_short(one['algo'])}" for folder, one in settings.items()}
    flat = {folder: {name: one.get(name) for name in names} | one["set"] for folder, one in settings.items()}
    groups: dict[str, list[Path]] = {}
    for folder, own in flat.items():
        peers = [flat[other] for other in flat if kinds[other] == kinds[folder]]
        special = [name for name, value in own.items() if any(peer.get(name) != value for peer in peers)]
        label = ", ".join([kinds[folder], *(f"{name}={json.dumps(own[name]):.40}" for name in special)])
        twins = (
            text for text, members in groups.items() if (kinds[members[0]], flat[members[0]]) == (kinds[folder], own)
        )
        groups.setdefault(next(twins, f"{label}, {folder}" if label in groups else label), []).append(folder)
    return groups


def _short(code: str) -> str:
    return Path(code).name if ".py" in code else code


def band(curves: Sequence[Curve]) -> tuple[np.ndarray, ...]:
    """Steps, and at each the mean, the least and the most of those runs that reach it."""
    arrays = [np.asarray(curve, float).T for curve in curves]
    steps = np.unique(np.concatenate([x for x, _ in arrays]))
    steps = steps[:: -(len(steps) // POINTS + 1)][::-1]
    values = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in arrays])
    return steps, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)
