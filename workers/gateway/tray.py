"""Closed rows that wait for the learner's credit, and their way into columns."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from rollmq.schemas.heads import mask_width
from rollmq.schemas.rows import MASK, NEXT_MASK, SCALARS, Layouts, Rows, breaks, no_rows
from rollmq.schemas.spaces import Arrays
from rollmq.workers.choosing import stack_leaves, stacked

MAX_BYTES = 64 << 20
CUT_BYTES = 8 << 20
_OVERHEAD = 1000  # of a row's Python objects


@dataclass(frozen=True, slots=True)
class Lead:
    """Plain steps that came together with the row after them, kept as arrays: a `Row` for each costs far more."""

    obs: Arrays
    action: Arrays
    logp: Sequence[float]
    reward: Sequence[float]


@dataclass(eq=False, slots=True)
class Row:
    policy: int
    slot: int
    episode: int
    agent: str
    t: int
    task: int
    obs: Arrays
    mask: np.ndarray | None
    action: Arrays | None = None
    logp: float = 0.0
    version: int = -1
    state: np.ndarray | None = None
    reward: float = 0.0
    next_obs: Arrays | None = None
    next_mask: np.ndarray | None = None
    terminated: bool = False
    truncated: bool = False
    lead: Lead | None = None

    @property
    def steps(self) -> int:
        return 1 + len(self.lead.reward) if self.lead else 1


class Tray:
    def __init__(self, layouts: Sequence[Layouts]) -> None:
        self._rows: deque[Row] = deque()
        self.steps = 0
        self.counts: Counter[str] = Counter()  # "dropped" rows, "late" rewards and "expired" episodes
        size = _OVERHEAD + max(2 * one.obs.nbytes + one.action.nbytes for one in layouts)
        self._room, self.cut_rows = max(MAX_BYTES // size, 1), max(CUT_BYTES // size, 1)

    def add(self, row: Row, wanted: bool) -> None:
        """Clients are never made to wait for room, so a full tray loses its oldest row."""
        if wanted:
            self._rows.append(row)
            self.steps += row.steps
        else:
            self.counts["dropped"] += row.steps
        while self.steps > self._room:
            self.counts["dropped"] += self._pop().steps

    def _pop(self) -> Row:
        self.steps -= (row := self._rows.popleft()).steps
        return row

    def drop_all(self) -> None:
        self.counts["dropped"] += self.steps
        self._rows.clear()
        self.steps = 0

    def take(self, steps: int) -> tuple[list[Row], Counter[str]]:
        counts, self.counts = self.counts, Counter()
        rows, left = [], max(self.steps - steps, 0)
        while self.steps > left:
            rows.append(self._pop())
        return rows, counts


def as_columns(rows: Sequence[Row], layouts: Layouts, first_slot: int) -> Rows:
    """One policy's rows, by slot, agent and time."""
    if not (rows := sorted(rows, key=attrgetter("slot", "agent"))):
        return no_rows(layouts)
    columns = {name: np.array([getattr(row, name) for row in rows], dtype) for name, dtype in SCALARS.items()}
    columns["slot"] += first_slot
    if layouts.multi_agent:
        columns["agent"] = np.array([row.agent for row in rows], np.str_)
    columns |= {key: np.full(len(rows), np.nan) for key in layouts.info_keys}
    if (
        mask_width(layouts.action)
        and (masks := stacked([m for r in rows for m in (r.mask, r.next_mask)], True)) is not None
    ):
        columns[MASK], columns[NEXT_MASK] = masks[::2], masks[1::2]
    if (state := stacked([row.state for row in rows], 0)) is not None and state.shape[1]:
        columns["state"] = state
    obs, action = (stack_leaves([getattr(row, name) for row in rows]) for name in ("obs", "action"))
    owners = np.repeat(np.arange(len(rows)), [row.steps for row in rows])
    if leads := [row.lead for row in rows if row.lead]:
        columns = {name: column[owners] for name, column in columns.items()}
        obs, action = [array[owners] for array in obs], [array[owners] for array in action]
        ahead = np.searchsorted(owners, owners, "right") - 1 - np.arange(len(owners))
        columns["t"] -= ahead
        led = ahead > 0
        columns["terminated"][led] = columns["truncated"][led] = False
        for name in ("logp", "reward"):
            columns[name][led] = np.concatenate([getattr(lead, name) for lead in leads])
        for array, *parts in zip(obs + action, *(lead.obs + lead.action for lead in leads), strict=True):
            array[led] = np.concatenate(parts)
    next_at = np.flatnonzero(breaks(columns))
    return Rows(columns, obs, action, next_at, stack_leaves([rows[i].next_obs for i in owners[next_at].tolist()]))
