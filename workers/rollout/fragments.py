"""Cuts the steps that instances have made since their last fragment into new fragments, with their rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import RESERVED, PolicyLayouts, Rows
from rollmq.schemas.wire.data_messages import MAX_DATA_MESSAGE_BYTES
from rollmq.schemas.wire.orders import BEYOND_QUOTA, Fragment
from rollmq.workers.rollout.buffer_view import BufferView
from rollmq.workers.rollout.instance import Instance
from rollmq.workers.rollout.instance_set import InstanceSet
from rollmq.workers.rollout.replay_log import encode_actions, encode_carries, update_checksums
from rollmq.workers.rollout.row_builder import build_rows

MAX_ROWS_BYTES = MAX_DATA_MESSAGE_BYTES * 7 // 8  # the rest is for the header


@dataclass(frozen=True)
class FragmentGroup:
    """The content of one data message. The lists have an entry for each policy."""

    fragments: tuple[Fragment, ...]
    rows: list[Rows]
    layouts: list[PolicyLayouts]

    @property
    def nbytes(self) -> int:
        """Of its rows, in memory."""
        return sum(sum(rows.sizes.values()) for rows in self.rows)

    def halves(self) -> tuple["FragmentGroup", "FragmentGroup"]:
        first, second = self.fragments[: len(self.fragments) // 2], self.fragments[len(self.fragments) // 2 :]
        middles = [sum(fragment.rows[policy] for fragment in first) for policy in range(len(self.rows))]
        pairs = list(zip(self.rows, middles, strict=True))
        return (
            FragmentGroup(first, [rows.between(0, middle) for rows, middle in pairs], self.layouts),
            FragmentGroup(second, [rows.between(middle, len(rows)) for rows, middle in pairs], self.layouts),
        )


def cut_fragments(instances: InstanceSet, chosen: Sequence[Instance]) -> FragmentGroup:
    """One fragment for each of `chosen`, which are in the order of their slots. None may be inside a reset."""
    views, histories = instances.views(chosen), [instance.history for instance in chosen]
    rows, row_counts, drop_counts = zip(*map(_finished_rows, views), strict=True)
    if sum(sum(part.sizes.values()) for part in rows) > MAX_ROWS_BYTES:
        _check_each_fits(rows, row_counts)

    logged_from = [max(history.position.step, history.seeded_at) for history in histories]
    actions = [leaf for view in views for leaf in encode_actions(view, logged_from)]
    carries = [encode_carries(view, len(chosen)) for view in views]
    update_checksums(views, [one.seeded_at for one in histories], [one.checksums for one in histories])

    all_actions: list[tuple[bytes, ...]] = [()] * len(chosen)
    if instances.records and (starts := [history.position.step for history in histories]) != logged_from:
        all_actions = list(zip(*(leaf for view in views for leaf in encode_actions(view, starts)), strict=True))

    by_instance = (zip(*parts, strict=True) for parts in (row_counts, actions, carries, drop_counts))
    fragments = tuple(
        instance.end_fragment(counts, own_actions, own_carries, sum(drops), whole)
        for instance, whole, counts, own_actions, own_carries, drops in zip(
            chosen, all_actions, *by_instance, strict=True
        )
    )
    instances.retire_timesteps(views)
    return FragmentGroup(fragments, list(rows), [view.buffer.layouts for view in views])


def _check_each_fits(rows: Sequence[Rows], row_counts: Sequence[list[int]]) -> None:
    """A data message can be split between fragments, but not within one."""
    starts = [0] * len(rows)
    for counts in zip(*row_counts, strict=True):
        sizes = Counter[str]()
        for policy, count in enumerate(counts):
            sizes.update(rows[policy].between(starts[policy], starts[policy] + count).sizes)
            starts[policy] += count
        if sizes.total() > MAX_ROWS_BYTES:
            ((column, size),) = sizes.most_common(1)
            fix = "Lower --envs-per-instance" if column in RESERVED else f"Leave out --info-key {column}"
            raise SpaceError(
                f"a few steps take {sizes.total():,} bytes, {size:,} of them in `{column}`, which is too much for one "
                f"data message. {fix}"
            )


def _finished_rows(view: BufferView) -> tuple[Rows, list[int], list[int]]:
    """One policy's rows; and for each instance how many it has, and how many lay beyond its quota of episodes."""
    meta, size, ordered = view.buffer.meta, view.buffer.size, view.by_trajectory
    own = view.has_outcome & (meta["version"][:size] >= 0).take(ordered)  # and not an opponent's
    wanted = own & (meta["task"][:size] != BEYOND_QUOTA).take(ordered)
    before, after = ordered[wanted], ordered[1:][wanted[:-1]]
    return build_rows(view.buffer, before, after), view.counts(before), view.counts(ordered[own & ~wanted])
