"""Warnings about a run that only its batches can show."""

import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase

import numpy as np

from rollmq.schemas.batch import Batch
from rollmq.schemas.wire.orders import SLOT_BLOCK

log = logging.getLogger("rollmq")


class BatchWarnings:
    def __init__(self, info_keys: Iterable[str], agent_patterns: Iterable[str] = ()) -> None:
        self._patterns = list(agent_patterns)
        self._unmatched = set(self._patterns)
        self._unseen_keys = set(info_keys)
        self._external_made = self._external_kept = 0
        self._judge_external_at = 20

    def check(self, batches: list[Batch], external_steps: int) -> None:
        self._check_info_keys(batches)
        if self._unmatched:
            self._check_patterns(batches)
        if external_steps:
            self._check_external(batches, external_steps)

    def _check_info_keys(self, batches: list[Batch]) -> None:
        """A key may come only with an episode's last step, so the warning waits for one."""
        self._unseen_keys = {key for key in self._unseen_keys if all(np.isnan(b[key]).all() for b in batches)}
        if self._unseen_keys and any((batch["terminated"] | batch["truncated"]).any() for batch in batches):
            log.warning("No step's info has held %s so far. Check --info-key", ", ".join(sorted(self._unseen_keys)))
            self._unseen_keys = set()

    def _check_patterns(self, batches: list[Batch]) -> None:
        """An agent may come late in an episode, so the warning waits until some have been played."""
        for agent in {agent for batch in batches for agent in np.unique(batch["agent"]).tolist()}:
            matches = (pattern for pattern in self._patterns if fnmatchcase(agent, pattern))
            self._unmatched.discard(agent if agent in self._patterns else next(matches, ""))
        if self._unmatched and any((batch["episode"] >= 2).any() for batch in batches):
            patterns = ", ".join(map(repr, sorted(self._unmatched)))
            log.warning("No agent has got its policy from %s so far. Check --agent-policy and its order", patterns)
            self._unmatched = set()

    def _check_external(self, batches: list[Batch], made: int) -> None:
        """Workers, or quick clients, may fill batches faster than a slow client ends a step."""
        self._external_made += made
        self._external_kept += sum(int((batch["slot"] >= SLOT_BLOCK).sum()) for batch in batches)
        if self._external_made >= self._judge_external_at:
            if 2 * self._external_kept < self._external_made:
                log.warning(
                    "Only %d of %d steps from external simulators were fresh enough to use. Raise --batch-steps, "
                    "run fewer workers beside them, or stream with a higher --max-lag",
                    self._external_kept,
                    self._external_made,
                )
            self._judge_external_at *= 10
