"""One step of an external simulator, as a gateway holds it, and the rows that such steps become."""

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
    events: list[int] | None = None  # the numbers of those that the client keeps for it, of which its `act` is first
    void: bool = False  # it belongs to an earlier learner, whose checkpoint may have it

    @property
    def steps(self) -> int:
        return 1 + len(self.earlier.reward) if self.earlier else 1


def to_rows(transitions: Sequence[Transition], layouts: PolicyLayouts, first_slot: int) -> Rows:
    """One policy's rows, in the order of the transitions."""
    if not transitions:
        return no_rows(layouts)
    buffer, last_timesteps = _as_timesteps(transitions, layouts)
    buffer.meta["slot"] += first_slot
    before = np.delete(np.arange(buffer.size), last_timesteps)
    return build_rows(buffer, before, before + 1)


def _as_timesteps(transitions: Sequence[Transition], layouts: PolicyLayouts) -> tuple[RolloutBuffer, np.ndarray]:
    """A transition of n steps becomes n + 1 timesteps. Also returns the index of each transition's last one."""

    def field(name: str) -> list[Any]:
        return list(map(attrgetter(name), transitions))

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
