"""Runs a policy for requests that belong to no slot: those of external simulators, and of a loaded policy's callers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.policy_file import Network
from rollmq.schemas.rows import MASK, PolicyLayouts
from rollmq.schemas.spaces.layout import Arrays
from rollmq.workers.inference.masks import allows_nothing, flat_mask
from rollmq.workers.inference.policy_runner import Choice, PolicyRunner

LEAST_LOGP = -80.0  # for an action from elsewhere that the policy would never take


class RequestRunner:
    """Checks what a caller gives, and draws the noise from a generator. Without a network it acts at random."""

    def __init__(self, layouts: PolicyLayouts, network: Network | None, rng: np.random.Generator) -> None:
        self.layouts, self.network, self._rng = layouts, network, rng
        self._runner = PolicyRunner(layouts, [network])
        self.state_width = self._runner.state_width

    def mask(self, obs: Arrays, given: Any, *batch_shape: int) -> np.ndarray | None:
        """The mask that was given, or else the observation's own, after checking it."""
        if given is None and self.layouts.mask_leaf is not None:
            given = obs[self.layouts.mask_leaf]
        if given is None:
            return None
        if not (width := self.layouts.action.mask_width):
            raise SpaceError("only Discrete and MultiDiscrete actions can have a mask")
        try:
            allowed = flat_mask(given, width, *batch_shape)
        except (TypeError, ValueError):
            raise SpaceError(f"{MASK} must be {width} flags, but it is {given!r:.80}") from None
        if allows_nothing(self.layouts.action, allowed.reshape(-1, width)).any():
            raise SpaceError("the action mask allows no action")
        return allowed

    def check_logged(self, action: Arrays, mask: np.ndarray | None, logp: float | None) -> None:
        """Checks an action that was chosen elsewhere."""
        if logp is not None and logp > 1e-4 and self.layouts.action.mask_width:
            raise SpaceError(f"logp is the logarithm of a probability, so it cannot be {logp:g}")
        if mask is not None:
            params = np.where(mask, np.float32(0), np.float32(-np.inf))[None]
            if not np.isfinite(self._runner.logp(params, [leaf[None] for leaf in action])).all():
                raise SpaceError("the action is one that its mask forbids")

    def choose(self, obs: Arrays, mask: np.ndarray | None, state: np.ndarray | None, deterministic: bool) -> Choice:
        """Each array has a row for each observation. A state of None is that of an episode's start."""
        count = len(obs[0])
        if state is None:
            state = np.zeros((count, self.state_width), np.float32)
        noise = self._runner.noise(count, lambda width: self._rng.uniform(1e-300, 1, (count, width)), deterministic)
        return self._runner.choose(obs, noise, deterministic, mask, state)

    def choose_each(
        self,
        obs: Sequence[Arrays],
        masks: Sequence[np.ndarray | None],
        states: Sequence[np.ndarray | None],
        deterministic: bool,
    ) -> Choice:
        """The same, from a list of single values."""
        state = np.array([self.state(known) for known in states]) if self.state_width else None
        return self.choose(stack_leaves(obs), stacked(masks, True), state, deterministic)

    def state(self, known: np.ndarray | None) -> np.ndarray:
        """A state of another width belongs to another network, so zeros take its place."""
        return known if known is not None and len(known) == self.state_width else np.zeros(self.state_width, np.float32)

    def logp(self, params: np.ndarray, actions: Arrays) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.fmax(self._runner.logp(params, actions), LEAST_LOGP)


def stacked(arrays: Sequence[np.ndarray | None], blank: Any) -> np.ndarray | None:
    """Those that are absent, or are not of the last one's shape, are filled with `blank`."""
    if (model := next((array for array in reversed(arrays) if array is not None), None)) is None:
        return None
    filler = np.full_like(model, blank)
    return np.array([filler if array is None or array.shape != model.shape else array for array in arrays])


def stack_leaves(values: Sequence[Any]) -> Arrays:
    return [np.array(arrays) for arrays in zip(*values, strict=True)]
