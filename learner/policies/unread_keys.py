"""Warns of the texts and sequences of an observation that a policy does not read."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from rollmq.schemas.policy_file import MlpPolicy
from rollmq.schemas.spaces.layout import Layout
from rollmq.schemas.spaces.leaves import TextLeaf

log = logging.getLogger("rollmq")


def warn_of_unread_keys(policy: Any, obs: Layout, critic_only: Collection[str]) -> None:
    """`policy` is an `MlpPolicy`, or a torch module that is known to run."""
    if isinstance(policy, MlpPolicy) or _is_built_in(policy):
        if names := [leaf.name for leaf in obs.leaves if isinstance(leaf, TextLeaf)]:
            log.warning(
                "The policy does not read %s, because the built-in policy reads no text. Batches and recordings have "
                "it, and a --policy of your own can read it",
                " and ".join(names),
            )
    elif names := _unread_by_module(policy, obs, critic_only):
        log.warning("The policy does not read %s: its params are computed without that", " and ".join(names))


def _is_built_in(policy: Any) -> bool:
    from rollmq.learner.export.module_validation import is_built_in  # only a module needs torch

    return is_built_in(policy)


def _unread_by_module(policy: Any, obs: Layout, critic_only: Collection[str]) -> list[str]:
    from rollmq.learner.export import module_validation

    trial = module_validation.trial_copy(policy, obs)
    inputs = module_validation.probe(policy, obs, np.random.default_rng(0))
    return [
        part.name
        for part, span in obs.spans
        if part.varies
        and not (part.path and str(part.path[0]) in critic_only)
        and not module_validation.reads(trial, inputs, span)
    ]
