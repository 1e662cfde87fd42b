"""Warns of what `--set` asked for, and the agents that were built have no use for."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.policies.networks import BUILT_IN
from rollmq.learner.policies.normalisation import Moments
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.spaces.heads import GaussianHead

log = logging.getLogger("rollmq")

NETWORK_SHAPE = ("hidden", "activation", "recurrent")


def warn_of_unused_hyperparameters(config: TrainerConfig, agents: Sequence[Agent]) -> None:
    """A hyperparameter counts as used if any policy uses it. One that switches something off is always obeyed."""
    by_agent = [dict(_unused(config, agent)) for agent in agents]
    by_reason: dict[str, list[str]] = {}
    for name in sorted(config.asked):
        value = getattr(config.hyperparameters, name)
        if value is not None and value is not False and all(name in unused for unused in by_agent):
            by_reason.setdefault(by_agent[0][name], []).append(name)
    for reason, names in by_reason.items():
        log.warning("Ignoring %s: %s", ", ".join(f"--set {name}" for name in names), reason)


def _unused(config: TrainerConfig, agent: Agent) -> Iterator[tuple[str, str]]:
    """Names with their reasons. Of two reasons for one name, the later is given."""
    module: Any = agent.policy.module
    own, built_in = config.make_policy is not None, type(module) in BUILT_IN.values()
    # An algorithm may shape further networks by these settings, as SAC does its critics. A target is only a copy.
    one_network = all(type(helper) is type(module) for helper in agent.helpers.values())
    has_ranges = any(isinstance(head, GaussianHead) and head.ranges[0].any() for head in agent.layouts.action.heads)
    normalises = any(isinstance(moments, Moments) for moments in agent.policy.moments)
    only_cnn = one_network and built_in and module.encoder.deep
    rules = (
        (not agent.policy.state_size, ["bptt"], "the policy is not recurrent"),
        (not normalises, ["normalise_obs"], "it is for Box observations other than images, and the env has none"),
        (not has_ranges, ["scale_actions"], "it is for Box actions with finite bounds, and the env has none"),
        (one_network and built_in and not agent.settings.hidden, ["activation"], "there is no hidden layer"),
        (only_cnn, ["hidden", "activation"], "all observations are images, whose CNN is followed by no MLP"),
        (own, ["scale_actions", *NETWORK_SHAPE * one_network], "the network is the one that --policy builds"),
    )
    return ((name, reason) for applies, names, reason in rules if applies for name in names)
