"""From the entries in the tables to fragments, and what a replay needs to check itself against them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.messages import Extras, Fragment, Page
from rollmq.schemas.parcels import MAX_PARCEL_BYTES
from rollmq.schemas.rows import MASK, NEXT_MASK, Rows
from rollmq.workers.actor import Actor
from rollmq.workers.instance import Instance
from rollmq.workers.script import OPEN_ROWS, count_open, log_dtype
from rollmq.workers.table import TERMINATED, TRUNCATED, VOID, Table


@dataclass(frozen=True)
class Cut:
    fragments: tuple[Fragment, ...]
    rows: list[Rows]
    extras: tuple[Extras, ...]


class Entries:
    """The entries that some instances have in one table. The instances are in the sequence of their slots."""

    def __init__(self, table: Table, instances: Sequence[Instance]) -> None:
        self.table = table
        self._slots = np.array([instance.slot for instance in instances])
        owners = table.meta["owner"][: table.size]
        self._ranks = np.searchsorted(self._slots, owners).clip(max=len(instances) - 1)
        self.mine = self._slots[self._ranks] == owners
        all_ = np.flatnonzero(self.mine)
        self._in_time = all_[np.argsort(owners[all_], kind="stable")]
        self._steps = table.meta["step"][self._in_time]
        self._now = self.per_entry([instance.step for instance in instances], self._in_time)

        meta = table.meta
        self.in_lanes = picks = all_[np.argsort((meta["slot"][all_] << 32) | meta["lane"][all_], kind="stable")]
        going, t, lane = meta["end"][picks] == 0, meta["t"][picks], meta["lane"][picks]
        self.closed = going.copy()
        self.closed[:-1] &= (lane[1:] == lane[:-1]) & (t[1:] == t[:-1] + 1)
        self.closed[-1:] = False
        self.carried = np.zeros(table.size, np.bool_)  # those still to be answered, or whose row is still open
        self.carried[picks[going & ~self.closed]] = True

    def per_entry(self, values: Sequence[int], picks: np.ndarray) -> np.ndarray:
        return np.array(values)[self._ranks[picks]]

    def counts(self, picks: np.ndarray) -> list[int]:
        if len(self._slots) == 1:
            return [len(picks)]
        return np.bincount(self._ranks[picks], minlength=len(self._slots)).tolist()

    def acted_since(self, steps: Sequence[int]) -> np.ndarray:
        since = self.per_entry(steps, self._in_time)
        asked = self.table.meta["end"][self._in_time] == 0
        return self._in_time[asked & (self._steps >= since) & (self._steps < self._now)]

    def unsummed(self, seeded: Sequence[int]) -> np.ndarray:
        """Those that are in no checksum yet, and came with or after the last seeded reset."""
        meta, picks = self.table.meta, self._in_time
        late = self._steps + (meta["t"][picks] == 0) > self.per_entry(seeded, picks)
        return picks[late & (meta["summed"][picks] == 0) & (meta["end"][picks] != VOID)]

    @property
    def in_progress(self) -> np.ndarray:
        return self._in_time[self.carried[self._in_time]]

    @property
    def open_rows(self) -> np.ndarray:
        return self._in_time[self.carried[self._in_time] & (self._steps < self._now)]

    def split(self, values: np.ndarray, counts: list[int]) -> list[bytes]:
        data, width, start, result = values.tobytes(), values[:1].nbytes, 0, []
        for count in counts:
            result.append(data[start : (start := start + count * width)])
        return result


def _sum_up(views: Sequence[Entries], instances: Sequence[Instance]) -> None:
    """Each column has a checksum of its own, so that where the cuts fall makes no difference."""
    stream = 0
    for view in views:
        counts = view.counts(picks := view.unsummed([instance.seeded for instance in instances]))
        view.table.meta["summed"][picks] = 1
        for values in (*(column.take(picks, 0) for column in view.table.obs), view.table.meta["reward"][picks]):
            for instance, data in zip(instances, view.split(values, counts), strict=True):
                instance.checksums[stream] = zlib.crc32(data, instance.checksums[stream])
            stream += 1


def compact(table: Table, policy: int, kept: np.ndarray, everyone: Sequence[Instance]) -> None:
    places = table.keep(kept)
    for instance in everyone:
        instance.moved(policy, places)


def prune(tables: Sequence[Table], replaying: Sequence[Instance], everyone: Sequence[Instance]) -> None:
    """Forgets the rows that a replay has made again."""
    views = [Entries(table, replaying) for table in tables]
    _sum_up(views, replaying)
    _compact_all(views, everyone)


def _compact_all(views: Sequence[Entries], everyone: Sequence[Instance]) -> None:
    for policy, view in enumerate(views):
        compact(view.table, policy, ~view.mine | view.carried, everyone)


def finish_replay(tables: Sequence[Table], instance: Instance, page: Page, everyone: Sequence[Instance]) -> str:
    """How the replay differed from the original, if it did."""
    prune(tables, [instance], everyone)
    names = [name for table in tables for name in (*(leaf.name for leaf in table.layouts.obs.leaves), "the rewards")]
    for name, now, then in zip(names, instance.checksums, page.checksums, strict=True):
        if now != then:
            return f"{name} differed"
    now_at = len(instance.idle) < instance.size, tuple(instance.episodes)
    if now_at != (instance.position.running, instance.position.episodes):
        return "episodes ended elsewhere"
    for table, carry in zip(tables, page.carry, strict=True):
        _restore(Entries(table, [instance]), carry)
    return ""


def _restore(view: Entries, carry: bytes) -> None:
    """Gives the entries that a replay has rebuilt what only the earlier worker knew."""
    table, picks = view.table, view.in_progress
    table.state[picks] = table.memory[table.meta["lane"][picks]] = 0  # unless the network is as wide as it was then
    if carry and len(picks):
        values = np.frombuffer(carry, np.float64, offset=OPEN_ROWS.size).reshape(len(picks), -1)
        table.meta["logp"][picks], table.meta["version"][picks] = values[:, 0], values[:, 1]
        if values.shape[1] == 2 + 2 * table.state.shape[1]:
            table.state[picks], table.memory[table.meta["lane"][picks]] = np.hsplit(values[:, 2:], 2)


def _carries(view: Entries, count: int) -> list[bytes]:
    table, open_rows = view.table, view.open_rows
    if not table.state.shape[1] and not len(open_rows):
        return [b""] * count
    ours = view.counts(open_rows[table.meta["version"][open_rows] >= 0])
    picks = view.in_progress
    meta = table.meta[picks]
    values = np.column_stack([meta["logp"], meta["version"], table.state[picks], table.memory[meta["lane"]]])
    parts = view.split(values, view.counts(picks))
    return [OPEN_ROWS.pack(rows) + part for rows, part in zip(ours, parts, strict=True)]


def cut(actors: Sequence[Actor], instances: Sequence[Instance], everyone: Sequence[Instance]) -> Cut:
    """One fragment for each of `instances`, none of which may be inside a reset."""
    views = [Entries(actor.table, instances) for actor in actors]
    logged_from = [max(instance.position.step, instance.seeded) for instance in instances]
    rows, counts, actions, dropped = [], [], [], np.array([instance.dropped for instance in instances])
    for actor, view in zip(actors, views, strict=True):
        table = actor.table
        actor.stamp()
        picks = view.acted_since(logged_from)
        lengths = view.counts(picks)
        for leaf, column in zip(table.layouts.action.leaves, table.action, strict=True):
            actions.append(view.split(column[picks].astype(log_dtype(leaf)), lengths))
        ours = view.closed & (table.meta["version"][view.in_lanes] >= 0)
        if not np.isfinite(table.meta["logp"][view.acted_since([i.position.step for i in instances])]).all():
            raise SpaceError("the policy returned NaN or infinity")
        wanted = ours & (table.meta["task"][view.in_lanes] >= 0)
        rows.append(_rows(table, view.in_lanes, wanted))
        counts.append(view.counts(view.in_lanes[wanted]))
        dropped += view.counts(view.in_lanes[ours & ~wanted])
    if (size := sum(a.nbytes for part in rows for a in (*part.obs, *part.next_obs))) > MAX_PARCEL_BYTES * 7 // 8:
        raise SpaceError(f"a few steps take {size:,} bytes, too much for one parcel. Lower --envs-per-instance")
    carries = [_carries(view, len(instances)) for view in views]
    _sum_up(views, instances)
    nested = (zip(*parts, strict=True) for parts in (counts, actions, carries))
    fragments = []
    for instance, drops, count, action, carry in zip(instances, dropped.tolist(), *nested, strict=True):
        page = Page(tuple(instance.resets), action, tuple(instance.checksums), carry)
        start, end = instance.position.step, instance.here()
        notes = drops, instance.late_rewards, instance.broken
        fragments.append(Fragment(instance.slot, instance.token, start, end, count, page, *notes))
        instance.position, instance.resets, instance.open_rows = end, [], count_open(page)
        instance.dropped, instance.late_rewards, instance.broken = 0, 0, ""
    _compact_all(views, everyone)
    return Cut(tuple(fragments), rows, tuple(Extras(a.table.mask.shape[1], a.table.state.shape[1]) for a in actors))


def _rows(table: Table, in_lanes: np.ndarray, wanted: np.ndarray) -> Rows:
    places = np.flatnonzero(wanted)
    first, second = in_lanes[places], in_lanes[places + 1]
    meta = table.meta
    end = meta["end"][second]
    columns = {name: meta[name][first] for name in ("slot", "episode", "t")}
    columns |= {"reward": meta["reward"][second], "terminated": end & TERMINATED > 0, "truncated": end & TRUNCATED > 0}
    columns |= {"logp": meta["logp"][first].astype(np.float32), "version": meta["version"][first]}
    columns["task"] = meta["task"][first]
    if table.layouts.multi_agent:
        columns["agent"] = np.array(list(table.agents), np.str_)[meta["agent"][first]]
    columns |= {key: table.info[second, index] for index, key in enumerate(table.layouts.info_keys)}
    for name, column, picks in (
        (MASK, table.mask, first),
        (NEXT_MASK, table.mask, second),
        ("state", table.state, first),
    ):
        if column.shape[1]:
            columns[name] = column[picks]
    next_at = np.flatnonzero(~wanted[places + 1])
    obs, action = ([array.take(first, 0) for array in arrays] for arrays in (table.obs, table.action))
    return Rows(columns, obs, action, next_at, [array.take(second[next_at], 0) for array in table.obs])
