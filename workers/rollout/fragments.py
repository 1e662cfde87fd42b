"""Cuts the steps that instances have made since their last fragment into new fragments, with their rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import PolicyLayouts, Rows
from rollmq.schemas.wire.data_messages import MAX_DATA_MESSAGE_BYTES
from rollmq.schemas.wire.orders import BEYOND_QUOTA, Fragment
from rollmq.workers.rollout.buffer_view import BufferView
from rollmq.workers.rollout.instance import Instance
from rollmq.workers.rollout.instance_set import InstanceSet
from rollmq.workers.rollout.replay_log import encode_actions, encode_carries, update_checksums
from rollmq.workers.rollout.row_builder import build_rows


@dataclass(frozen=True)
class FragmentGroup:
    """The content of one data message. The lists have an entry for each policy."""

    fragments: tuple[Fragment, ...]
    rows: list[Rows]
    layouts: list[PolicyLayouts]


def cut_fragments(instances: InstanceSet, chosen: Sequence[Instance]) -> FragmentGroup:
    """One fragment for each of `chosen`, which are in the order of their slots. None may be inside a reset."""
    views, histories = instances.views(chosen), [instance.history for instance in chosen]
    rows, row_counts, drop_counts = zip(*map(_finished_rows, views), strict=True)
    size = sum(leaf.nbytes for part in rows for leaf in (*part.obs, *part.next_obs))
    if size > MAX_DATA_MESSAGE_BYTES * 7 // 8:
        raise SpaceError(f"a few steps take {size:,} bytes, too much for one data message. Lower --envs-per-instance")

    logged_from = [max(history.position.step, history.seeded_at) for history in histories]
    actions = [leaf for view in views for leaf in encode_actions(view, logged_from)]
    carries = [encode_carries(view, len(chosen)) for view in views]
    update_checksums(views, [one.seeded_at for one in histories], [one.checksums for one in histories])

    by_instance = (zip(*parts, strict=True) for parts in (row_counts, actions, carries, drop_counts))
    fragments = tuple(
        instance.end_fragment(own_counts, own_actions, own_carries, sum(own_drops))
        for instance, own_counts, own_actions, own_carries, own_drops in zip(chosen, *by_instance, strict=True)
    )
    instances.retire_timesteps(views)
    return FragmentGroup(fragments, list(rows), [view.buffer.layouts for view in views])


def _finished_rows(view: BufferView) -> tuple[Rows, list[int], list[int]]:
    """One policy's rows; and for each instance how many it has, and how many lay beyond its quota of episodes."""
    meta, size, ordered = view.buffer.meta, view.buffer.size, view.by_trajectory
    own = view.has_outcome & (meta["version"][:size] >= 0).take(ordered)  # and not an opponent's
    wanted = own & (meta["task"][:size] != BEYOND_QUOTA).take(ordered)
    before, after = ordered[wanted], ordered[1:][wanted[:-1]]
    return build_rows(view.buffer, before, after), view.counts(before), view.counts(ordered[own & ~wanted])
