"""What the learner's machine can hold, and the refusal of a run that cannot fit."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import SCALARS, PolicyLayouts
from rollmq.schemas.wire.orders import Order
from rollmq.schemas.wire.run_spec import RunSpec

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
SMALLER_BATCH = "Make the batch smaller (--envs, --horizon), or shrink the observations."
_SCALAR_BYTES = sum(dtype.itemsize for dtype in SCALARS.values())


@functools.cache
def memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def in_words(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size:.0f} bytes"


def order_needs(spec: RunSpec, layouts: Iterable[PolicyLayouts], order: Order, ahead: int) -> dict[str, int]:
    """At the least: a batch is held as it arrived and again as it is sorted, beside those that are sampled `ahead`."""
    steps = order.stream or order.episodes or order.steps * len(spec.instances) * spec.instance_size
    row = min(_SCALAR_BYTES + one.obs.nbytes + one.action.nbytes + 8 * len(one.info_keys) for one in layouts)
    copies = 2 + ahead
    return {f"{copies} copies of a batch of {steps:,} steps, at {in_words(row)} a step": copies * steps * row}


def check_fit(needs: Mapping[str, int], advice: str) -> None:
    """`needs` has the bytes of each thing that is held at the same time, by its description."""
    if (total := sum(needs.values())) > (memory := memory_bytes()):
        parts = [f"{in_words(size)} for {what}" for what, size in needs.items()]
        summed = parts[0] if len(parts) == 1 else f"{in_words(total)} ({'; '.join(parts)})"
        raise UsageError(f"The learner needs {summed}, and this machine has {in_words(memory)} of memory. {advice}")
