"""Warns of what `--set` asked for, and the agents that were built have no use for."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.policies.networks import BUILT_IN, ActorOnlyPolicy, Policy
from rollmq.learner.policies.normalisation import Moments
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.spaces.heads import GaussianHead

log = logging.getLogger("rollmq")

NETWORK_SHAPE = ("hidden", "activation", "recurrent")
_OWN_NETWORK = "the network is the one that --policy builds"


def warn_of_unused_hyperparameters(config: TrainerConfig, agents: Sequence[Agent]) -> None:
    """A hyperparameter counts as used if any policy uses it."""
    by_agent = [dict(_unused(config, agent)) for agent in agents]
    by_reason: dict[str, list[str]] = {}
    for name in sorted(config.asked):
        if all(name in unused for unused in by_agent):
            by_reason.setdefault(by_agent[0][name], []).append(name)
    for reason, names in by_reason.items():
        log.warning("Ignoring %s: %s", ", ".join(f"--set {name}" for name in names), reason)


def _unused(config: TrainerConfig, agent: Agent) -> Iterator[tuple[str, str]]:
    """Names with their reasons. Of two reasons for one name, the later is given."""
    module: Any = agent.policy.module
    own, built_in = config.make_policy is not None, type(module) in BUILT_IN.values()
    # An algorithm may shape further networks by these settings, as SAC does its critics. A target is only a copy.
    one_network = all(type(helper) is type(module) for helper in agent.helpers.values())
    has_box = any(isinstance(head, GaussianHead) for head in agent.layouts.action.heads)
    has_built_in = any(isinstance(part, Policy | ActorOnlyPolicy) for part in agent.modules())
    normalises = any(isinstance(moments, Moments) for moments in agent.policy.moments)
    only_cnn = one_network and built_in and module.encoder.deep
    rules = (
        (not agent.policy.state_size, ["bptt"], "the policy is not recurrent"),
        (not normalises, ["normalise_obs"], "it is for Box observations other than images, and the env has none"),
        (not has_box, ["scale_actions"], "it is for Box actions, and the env has none"),
        (one_network and built_in and not agent.settings.hidden, ["activation"], "there is no hidden layer"),
        (only_cnn, ["hidden", "activation"], "all observations are images, whose CNN is followed by no MLP"),
        (own and one_network, NETWORK_SHAPE, _OWN_NETWORK),
        (own and not has_built_in, ["scale_actions"], _OWN_NETWORK),
    )
    for applies, names, reason in rules:
        for name in names if applies else ():
            if getattr(agent.settings, name, None) not in (None, False):  # what is switched off is off all the same
                yield name, reason
    if agent.policy.squash and not agent.settings.scale_actions:
        yield "scale_actions", "a squashed action is always scaled to its Box"
