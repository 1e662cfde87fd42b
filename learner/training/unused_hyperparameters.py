"""Warns of what `--set` asked for, and the agents that were built have no use for."""

import logging
from collections.abc import Collection, Iterator, Sequence

from rollmq.learner.algorithms.common.hyperparameters import ActorCriticSettings, ReplaySettings
from rollmq.learner.algorithms.common.schedules import SCHEDULED
from rollmq.learner.algorithms.defaults import PPO
from rollmq.learner.policies.specification import is_normalised
from rollmq.learner.training.engine import NetworkFacts
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.heads import GaussianHead

log = logging.getLogger("rollmq")

NETWORK_SHAPE = ("hidden", "activation", "recurrent")
_OWN_NETWORK = "the network is the one that --policy builds"


def warn_of_unused_hyperparameters(config: TrainerConfig, agents: Sequence[tuple[PolicyLayouts, NetworkFacts]]) -> None:
    """A hyperparameter counts as used if any policy uses it."""
    by_agent = [dict(_unused(config, *agent)) for agent in agents]
    by_reason: dict[str, list[str]] = {}
    for name in sorted(config.asked):
        if all(name in unused for unused in by_agent):
            by_reason.setdefault(by_agent[0][name], []).append(name)
    for reason, names in by_reason.items():
        log.warning("Ignoring %s: %s", ", ".join(f"--set {name}" for name in names), reason)


def warn_of_unreported_schedules(config: TrainerConfig, metrics: Collection[str]) -> None:
    """A user's algorithm inherits these settings, and only its metrics can show that it follows them."""
    chosen = config.hyperparameters
    shown_by = {"target_kl": "epochs"}
    for name in SCHEDULED:
        if getattr(chosen, f"{name}_schedule", None) != "constant":
            shown_by |= {f"{name}_schedule": name, f"final_{name}": name}
    bases = [base for base in (PPO, ActorCriticSettings, ReplaySettings) if isinstance(chosen, base)]
    for name, metric in shown_by.items():
        inherited = any(hasattr(base, name) for base in bases)
        if inherited and name in config.asked and getattr(chosen, name) is not None and metric not in metrics:
            log.warning("The algorithm's `update` returns no %r, so it may be ignoring --set %s", metric, name)


def _unused(config: TrainerConfig, layouts: PolicyLayouts, facts: NetworkFacts) -> Iterator[tuple[str, str]]:
    """Names with their reasons. Of two reasons for one name, the later is given."""
    chosen, own = config.hyperparameters, config.make_policy is not None
    one_network = facts.only_network  # an algorithm may shape further networks by these settings, as SAC its critics
    has_box = any(isinstance(head, GaussianHead) for head in layouts.action.heads)
    normalises = any(map(is_normalised, layouts.obs.leaves))
    rules = (
        (not facts.recurrent, ["bptt"], "the policy is not recurrent"),
        (not normalises, ["normalise_obs"], "it is for Box observations other than images, and the env has none"),
        (not has_box, ["scale_actions"], "it is for Box actions, and the env has none"),
        (one_network and facts.built_in and not chosen.hidden, ["activation"], "there is no hidden layer"),
        (
            one_network and facts.only_cnn,
            ["hidden", "activation"],
            "all observations are images, whose CNN is followed by no MLP",
        ),
        (own and one_network, NETWORK_SHAPE, _OWN_NETWORK),
        (own and not facts.has_built_in, ["scale_actions"], _OWN_NETWORK),
    )
    for applies, names, reason in rules:
        for name in names if applies else ():
            if getattr(chosen, name, None) not in (None, False):  # what is switched off is off all the same
                yield name, reason
    if facts.squashes and not chosen.scale_actions:
        yield "scale_actions", "a squashed action is always scaled to its Box"
    for name in SCHEDULED:
        if getattr(chosen, f"{name}_schedule", None) == "constant":
            yield f"final_{name}", f"{name}_schedule is constant"
    shape, anneals = getattr(chosen, "lr_schedule", None), getattr(chosen, "anneal_lr", False)
    if shape and anneals == (shape == "constant"):
        yield "anneal_lr", f"lr_schedule is {shape}"
    elif not (shape or anneals) and getattr(chosen, "final_lr", None) is not None:
        yield "anneal_lr", "final_lr gives the learning rate a linear schedule"
    if getattr(chosen, "ent_coef_schedule", None) in ("linear", "cosine") and not (
        getattr(chosen, "ent_coef", 1) or getattr(chosen, "final_ent_coef", None)
    ):
        yield "ent_coef_schedule", "ent_coef is 0 from the start to the end"
