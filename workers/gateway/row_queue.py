"""The finished steps of external simulators, which wait for the learner's credit and are then made into rows."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from rollmq.schemas.rows import PolicyLayouts, Rows, no_rows
from rollmq.schemas.spaces.layout import Arrays
from rollmq.workers.inference.request_runner import stack_leaves, stacked
from rollmq.workers.rollout.buffer import RolloutBuffer
from rollmq.workers.rollout.row_builder import build_rows

MAX_BYTES = 64 << 20
CUT_BYTES = 8 << 20
_OVERHEAD = 1000  # of a transition's Python objects


@dataclass(frozen=True, slots=True)
class EarlierSteps:
    """Plain steps that arrived with the transition after them. Arrays cost far less than a transition for each."""

    obs: Arrays
    action: Arrays
    logp: Sequence[float]
    reward: Sequence[float]


@dataclass(eq=False, slots=True)
class Transition:
    """One step of one agent. The episode tracker fills it in as the client's events come."""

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
    end: int = 0
    earlier: EarlierSteps | None = None

    @property
    def steps(self) -> int:
        return 1 + len(self.earlier.reward) if self.earlier else 1


class RowQueue:
    def __init__(self, layouts: Sequence[PolicyLayouts]) -> None:
        self._transitions: deque[Transition] = deque()
        self.steps = 0
        self.counts: Counter[str] = Counter()  # of "dropped" rows, "late" rewards and "expired" episodes
        step_bytes = _OVERHEAD + max(2 * one.obs.nbytes + one.action.nbytes for one in layouts)
        self._capacity = max(MAX_BYTES // step_bytes, 1)
        self.cut_rows = max(CUT_BYTES // step_bytes, 1)  # the most that one fragment should hold

    def add(self, transition: Transition, wanted: bool) -> None:
        """Clients are never made to wait for room, so a full queue loses its oldest step."""
        if wanted:
            self._transitions.append(transition)
            self.steps += transition.steps
        else:
            self.counts["dropped"] += transition.steps
        while self.steps > self._capacity:
            self.counts["dropped"] += self._pop().steps

    def _pop(self) -> Transition:
        transition = self._transitions.popleft()
        self.steps -= transition.steps
        return transition

    def drop_all(self) -> None:
        self.counts["dropped"] += self.steps
        self._transitions.clear()
        self.steps = 0

    def take(self, steps: int) -> tuple[list[Transition], Counter[str]]:
        """The oldest transitions, up to about so many steps, and the counts since the last call."""
        counts, self.counts = self.counts, Counter()
        taken, left = [], max(self.steps - steps, 0)
        while self.steps > left:
            taken.append(self._pop())
        return taken, counts


def to_rows(transitions: Sequence[Transition], layouts: PolicyLayouts, first_slot: int) -> Rows:
    """One policy's rows, by slot, agent and time."""
    if not transitions:
        return no_rows(layouts)
    buffer, last_timesteps = _as_timesteps(sorted(transitions, key=attrgetter("slot", "agent")), layouts)
    buffer.meta["slot"] += first_slot
    before = np.delete(np.arange(buffer.size), last_timesteps)
    return build_rows(buffer, before, before + 1)


def _as_timesteps(transitions: Sequence[Transition], layouts: PolicyLayouts) -> tuple[RolloutBuffer, np.ndarray]:
    """A transition of n steps becomes n + 1 timesteps. Also returns the index of each transition's last one."""

    def field(name: str) -> list[Any]:
        return [getattr(transition, name) for transition in transitions]

    lengths = np.array(field("steps")) + 1
    outcomes = np.cumsum(lengths) - 1
    own = outcomes - 1  # the timesteps of the transitions' own observations and actions
    owner = np.repeat(np.arange(len(transitions)), lengths)
    offset = np.arange(len(owner)) - own[owner]

    buffer = RolloutBuffer(layouts)
    buffer.skip(len(owner))
    meta = buffer.meta
    for name in ("slot", "episode", "task", "version"):
        meta[name][: buffer.size] = np.array(field(name))[owner]
    meta["t"][: buffer.size] = np.array(field("t"))[owner] + offset
    meta["agent"][: buffer.size] = np.array([buffer.agent_number(name) for name in field("agent")])[owner]
    meta["logp"][own], meta["reward"][outcomes], meta["end"][outcomes] = field("logp"), field("reward"), field("end")
    _put(buffer.obs, own, stack_leaves(field("obs")))
    _put(buffer.obs, outcomes, stack_leaves(field("next_obs")))
    _put(buffer.action, own, stack_leaves(field("action")))

    for indices, name in ((own, "mask"), (outcomes, "next_mask")):
        if (masks := stacked(field(name), True)) is not None:
            buffer.set_mask(indices, masks, len(indices))
    if (states := stacked(field("state"), 0)) is not None:
        buffer.set_state_width(states.shape[1])
        buffer.state[own] = states

    if earlier := [steps for steps in field("earlier") if steps]:
        indices = np.flatnonzero(offset < 0)
        meta["logp"][indices] = np.concatenate([steps.logp for steps in earlier])
        meta["reward"][indices + 1] = np.concatenate([steps.reward for steps in earlier])
        leaves = zip(*(steps.obs + steps.action for steps in earlier), strict=True)
        _put(buffer.obs + buffer.action, indices, [np.concatenate(parts) for parts in leaves])
    return buffer, outcomes


def _put(columns: Arrays, indices: np.ndarray, values: Arrays) -> None:
    for column, leaf in zip(columns, values, strict=True):
        column[indices] = leaf
