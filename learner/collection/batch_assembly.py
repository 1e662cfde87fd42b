"""From the fragments of a finished order to rows whose bytes do not depend on how they arrived."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollmq.learner.collection.order_tracker import FinishedOrder, RowRange
from rollmq.schemas.batch import Batch
from rollmq.schemas.rows import PolicyLayouts, Rows, breaks, concatenate


def assemble(finished: FinishedOrder, policy: int, layouts: PolicyLayouts, after_flush: bool) -> tuple[Batch, int]:
    """One policy's batch; and how many rows were dropped, because they were stale or their episode was not whole."""
    order = finished.order
    rows, dropped = _sorted_rows(finished.ranges, policy, bool(order.episodes))
    fragments = tuple(part.fragment for part in finished.ranges if part.fragment)
    rows = replace(rows, after_flush=after_flush, fragments=fragments)
    if not order.stream or (fresh := rows.columns["version"] >= order.version - order.max_lag).all():
        return Batch(rows, layouts), dropped
    fresh_rows = replace(rows.take(np.flatnonzero(fresh)), after_flush=after_flush, fragments=fragments)
    batch = Batch(fresh_rows, layouts, stale_too=rows)
    return batch, len(rows) - len(batch)


def _sorted_rows(ranges: Sequence[RowRange], policy: int, whole_episodes: bool) -> tuple[Rows, int]:
    """By slot, agent and time."""
    # Sorting the ranges spares a second copy, but cuts up the data messages if each has a part of every slot's rows.
    several = len(ranges) > len({part.slot for part in ranges})
    runs: list[list] = []  # neighbours in a data message are copied together
    for part in ranges if several else sorted(ranges, key=lambda part: part.slot):
        source, start, stop = part.rows[policy], part.starts[policy], part.stops[policy]
        if runs and runs[-1][0] is source and runs[-1][2] == start:
            runs[-1][2] = stop
        else:
            runs.append([source, start, stop])
    rows = concatenate([one if stop - start == len(one) else one.between(start, stop) for one, start, stop in runs])
    if "agent" in rows.columns:
        rows.columns["agent"] = np.array(rows.columns["agent"].tolist(), np.str_)  # as wide as these names need
        # A worker's trajectory ids are reused in any order, so an agent's episodes need sorting too.
        rows = rows.take(np.lexsort([rows.columns[name] for name in ("episode", "agent", "slot")]))
    elif several:
        rows = rows.take(np.argsort(rows.columns["slot"], kind="stable"))
    else:
        return rows, 0
    return _close_broken_episodes(rows, whole_episodes)


def _close_broken_episodes(rows: Rows, whole_episodes: bool) -> tuple[Rows, int]:
    """Deals with episodes that broke off in mid-order: their slot was not replayed, or an opponent took over."""
    columns = rows.columns
    last = breaks(columns)
    cut = last & ~(columns["terminated"] | columns["truncated"])
    if whole_episodes:
        trajectory_of_row, trajectory_is_cut = np.cumsum(last) - last, cut[last]
        kept = np.flatnonzero(~trajectory_is_cut[trajectory_of_row])
        return rows.take(kept), len(rows) - len(kept)
    for name in ("slot", "agent"):
        if name in columns:
            cut[:-1] &= columns[name][1:] == columns[name][:-1]
    columns["truncated"][:-1] |= cut[:-1]
    return replace(rows, broken_off=tuple(np.flatnonzero(cut[:-1]).tolist())), 0
