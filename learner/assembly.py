"""From the fragments of a finished order to rows whose bytes do not depend on how they arrived."""

from collections.abc import Sequence

import numpy as np

from rollmq.learner.ledger import Finished, Piece
from rollmq.schemas.batch import Batch
from rollmq.schemas.rows import Layouts, Rows, breaks, concatenate


def assemble(finished: Finished, policy: int, layouts: Layouts) -> tuple[Batch, int]:
    """One policy's batch; and how many rows were dropped, because they were stale or their episode was not whole."""
    order = finished.order
    rows, dropped = _in_order(finished.pieces, policy, bool(order.episodes))
    if not order.stream or (fresh := rows.columns["version"] >= order.version - order.max_lag).all():
        return Batch(rows, layouts), dropped
    batch = Batch(rows.take(np.flatnonzero(fresh)), layouts)
    batch._with_stale = rows
    return batch, len(rows) - len(batch)


def _in_order(pieces: Sequence[Piece], policy: int, whole_episodes: bool) -> tuple[Rows, int]:
    """By slot, agent and time."""
    runs: list[list] = []  # neighbours in a parcel are copied together
    for piece in sorted(pieces, key=lambda piece: piece.slot):
        source, start, stop = piece.rows[policy], piece.starts[policy], piece.stops[policy]
        if runs and runs[-1][0] is source and runs[-1][2] == start:
            runs[-1][2] = stop
        else:
            runs.append([source, start, stop])
    rows = concatenate([source.between(start, stop) for source, start, stop in runs])
    several = len(pieces) > len({piece.slot for piece in pieces})
    if "agent" in rows.columns:
        rows.columns["agent"] = np.array(rows.columns["agent"].tolist(), np.str_)  # as wide as these names need
        # A worker's lanes are reused in any sequence, so an agent's episodes need sorting too.
        rows = rows.take(np.lexsort([rows.columns[name] for name in ("episode", "agent", "slot")]))
    elif several:
        rows = rows.take(np.argsort(rows.columns["slot"], kind="stable"))
    else:
        return rows, 0
    return _mend(rows, whole_episodes)


def _mend(rows: Rows, whole_episodes: bool) -> tuple[Rows, int]:
    """Deals with episodes that broke off in mid-order: their slot was not replayed, or an opponent took over."""
    columns = rows.columns
    last = breaks(columns)
    cut = last & ~(columns["terminated"] | columns["truncated"])
    if whole_episodes:
        kept = np.flatnonzero(~cut[last][np.cumsum(last) - last])
        return rows.take(kept), len(rows) - len(kept)
    for name in ("slot", "agent"):
        if name in columns:
            cut[:-1] &= columns[name][1:] == columns[name][:-1]
    columns["truncated"][:-1] |= cut[:-1]
    return rows, 0
