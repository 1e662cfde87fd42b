"""Actions for observations that belong to no slot: those of outside simulators, and of a loaded policy's callers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollmq.schemas.errors import Error, SpaceError
from rollmq.schemas.graphs import Network
from rollmq.schemas.heads import mask_width
from rollmq.schemas.rows import MASK, Layouts
from rollmq.schemas.spaces import Arrays
from rollmq.workers.actions import Actions, steered
from rollmq.workers.table import flat_mask

LEAST_LOGP = -80.0  # for an action from elsewhere that the policy would never take


class Choice(NamedTuple):
    params: np.ndarray
    actions: Arrays  # the samples; `Actions.for_env` makes the env's copies
    state: np.ndarray  # for the next step


class Chooser:
    """Without a network it plays at random. It keeps no state but its generator's."""

    def __init__(self, layouts: Layouts, network: Network | None, rng: np.random.Generator) -> None:
        self.layouts, self.network, self._rng = layouts, network, rng
        self.actions = Actions(layouts)
        self.state_width = network.info.state if network else 0
        self._squash = bool(network and network.info.squash)

    def mask(self, obs: Arrays, given: Any, *lead: int) -> np.ndarray | None:
        """The one that was given, or else the observation's own; checked."""
        if given is None and (leaf := self.layouts.mask_leaf) is not None:
            given = obs[leaf]
        if given is None:
            return None
        if not (width := mask_width(self.layouts.action)):
            raise SpaceError("only Discrete and MultiDiscrete actions can have a mask")
        try:
            allowed = flat_mask(given, width, *lead)
        except (TypeError, ValueError):
            raise SpaceError(f"{MASK} must be {width} flags, but it is {given!r:.80}") from None
        if self.actions.blocked(allowed.reshape(-1, width)).any():
            raise SpaceError("the action mask allows no action")
        return allowed

    def check_logged(self, action: Arrays, mask: np.ndarray | None, logp: float | None) -> None:
        if logp is not None and logp > 1e-4 and mask_width(self.layouts.action):
            raise SpaceError(f"logp is the logarithm of a probability, so it cannot be {logp:g}")
        if mask is not None:
            params = np.where(mask, np.float32(0), np.float32(-np.inf))[None]
            if not np.isfinite(self.actions.logp(params, [array[None] for array in action], False, False)).all():
                raise SpaceError("the action is one that its mask forbids")

    def choose(self, obs: Arrays, mask: np.ndarray | None, state: np.ndarray | None, deterministic: bool) -> Choice:
        """All have a row for each observation. No state is an episode's first."""
        count, network = len(obs[0]), self.network
        state = np.zeros((count, self.state_width), np.float32) if state is None else state
        params, *after = network([*obs, state]) if network else [np.zeros((count, self.actions.width), np.float32)]
        if not np.isfinite(params).all():
            raise Error("the policy returned NaN or infinity")
        params = steered(params, mask, network, deterministic)
        if deterministic and network:
            noise = np.zeros(params.shape)
        else:
            noise = self.actions.noise(self._rng.uniform(1e-300, 1, params.shape), not network)
        return Choice(params, self.actions.sample(params, noise, self._squash), after[0] if after else state)

    def choose_each(
        self,
        obs: Sequence[Arrays],
        masks: Sequence[np.ndarray | None],
        states: Sequence[np.ndarray | None],
        deterministic: bool,
    ) -> Choice:
        """The same from single values."""
        state = np.array([*map(self.state, states)]) if self.state_width else None
        return self.choose(stack_leaves(obs), stacked(masks, True), state, deterministic)

    def state(self, known: np.ndarray | None) -> np.ndarray:
        """One of another width is another network's, so the memory starts blank."""
        return known if known is not None and len(known) == self.state_width else np.zeros(self.state_width, np.float32)

    def logp(self, params: np.ndarray, actions: Arrays) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.fmax(self.actions.logp(params, actions, not self.network, self._squash), LEAST_LOGP)


def stacked(arrays: Sequence[np.ndarray | None], blank: Any) -> np.ndarray | None:
    """Those that are absent, or are not of the last one's shape, are filled with `blank`."""
    if (model := next((array for array in reversed(arrays) if array is not None), None)) is None:
        return None
    filler = np.full_like(model, blank)
    return np.array([filler if array is None or array.shape != model.shape else array for array in arrays])


def stack_leaves(values: Sequence[Any]) -> Arrays:
    return [np.array(arrays) for arrays in zip(*values, strict=True)]
