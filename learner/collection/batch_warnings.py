"""Warnings about a run that only its batches can show."""

import logging
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rollmq.schemas.batch import Batch, layouts_of, rows_of
from rollmq.schemas.wire.episode_values import EPISODE_VALUES, UNREADABLE, UNREPORTED
from rollmq.schemas.wire.orders import SLOT_BLOCK
from rollmq.schemas.wire.run_spec import PolicyMapping

log = logging.getLogger("rollmq")


class BatchWarnings:
    def __init__(self, info_keys: Iterable[str], agent_policies: dict[str, str]) -> None:
        self._mapping, self._unmatched = PolicyMapping(agent_policies), set(agent_policies)
        self._unseen_keys = set(info_keys)
        self._external_made = self._external_kept = 0
        self._judge_external_at = 20
        self._given_keys: set[str] = set()  # of --episode-key
        self._key_at_ends: dict[tuple[int, str], set[bool]] = defaultdict(set)  # present, absent or both
        self._success_seen = self._unreported_seen = False
        self._said: set[str] = set()

    def check(self, batches: list[Batch], external_steps: int) -> None:
        self._check_info_keys(batches)
        if layouts_of(batches[0]).episode_keys or any(EPISODE_VALUES in rows_of(batch).columns for batch in batches):
            self._check_episode_values(batches)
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

    def _check_episode_values(self, batches: list[Batch]) -> None:
        keys = layouts_of(batches[0]).episode_keys
        columns = [rows_of(b).columns.get(EPISODE_VALUES, np.full((len(b), 1 + len(keys)), np.nan)) for b in batches]
        at_ends = [column[rows_of(batch).episode_ends] for column, batch in zip(columns, batches, strict=True)]
        successes = np.concatenate(at_ends)[:, 0]
        self._success_seen |= bool((successes >= 0).any())
        self._unreported_seen |= UNREPORTED in successes
        if UNREADABLE in successes:
            self._warn_once(
                "An episode's info['is_success'] is neither a boolean nor a number from 0 to 1, "
                "so success_rate leaves such episodes out"
            )
        if self._unreported_seen and (self._success_seen or keys):
            self._warn_once(
                "External simulators, and workers with an older rollmq, do not report `info`, "
                "so success_rate and --episode-key leave their episodes out. Upgrade such workers"
            )
        at_ends = [own[own[:, 0] != UNREPORTED] for own in at_ends]
        for place, key in enumerate(keys, 1):
            if not all(np.isnan(column[:, place]).all() for column in columns):
                self._given_keys.add(key.path)
            for policy, own in enumerate(at_ends):
                self._key_at_ends[policy, key.path].update(np.unique(np.isnan(own[:, place])).tolist())
            mixed = any(len(self._key_at_ends[policy, key.path]) > 1 for policy in range(len(batches)))
            if key.path not in self._given_keys and any(map(len, at_ends)):
                step = "episode's last" if key.reduction == "last" else "step's"
                self._warn_once(f"No {step} info has held {key.path} so far. Check --episode-key")
            elif key.reduction == "last" and mixed:
                self._warn_once(
                    f"Some episodes' last info lacks {key.path}, so {key.metric} leaves them out. "
                    f"With --episode-key {key.path}:sum, a value that is absent counts as 0"
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def _check_patterns(self, batches: list[Batch]) -> None:
        """An agent may come late in an episode, so the warning waits until some have been played."""
        agents = {agent for batch in batches for agent in np.unique(batch["agent"]).tolist()}
        self._unmatched.difference_update(map(self._mapping.pattern_of, agents))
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
                    "run fewer workers beside them, stream with a higher --max-lag, or pass --pace-clients",
                    self._external_kept,
                    self._external_made,
                )
            self._judge_external_at *= 10
