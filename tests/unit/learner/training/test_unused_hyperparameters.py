"""Nothing that `--set` changes is ignored without a warning."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import rollmq
from rollmq._config.algorithm_lookup import BUILT_IN_ALGORITHMS, find_algorithm
from rollmq._config.training import resolve_training
from rollmq.learner.training.engine import engine_of
from rollmq.learner.training.unused_hyperparameters import warn_of_unused_hyperparameters
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.description import Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe

VECTOR, IMAGE, CHOICE = Box(-1, 1, (2,)), Box(0, 255, (36, 36, 1), np.uint8), Discrete(2)
SHAPE, OWN = {"hidden": [8], "activation": "relu"}, {"policy": rollmq.Policy}


def recurrent(*spaces):
    return rollmq.Policy(*spaces, recurrent="gru")


# The run's settings, its hyperparameters, each policy's two spaces, and the hyperparameters that are unused.
CASES = [
    ({}, SHAPE | {"recurrent": "gru", "bptt": 4, "normalise_obs": True, "scale_actions": True}, [(VECTOR, VECTOR)], ""),
    (
        OWN,
        SHAPE | {"recurrent": "gru", "scale_actions": True},
        [(VECTOR, VECTOR)],
        "activation hidden recurrent",
    ),
    (OWN, {"recurrent": None, "normalise_obs": True}, [(VECTOR, VECTOR)], ""),
    (OWN | {"algo": "dqn"}, SHAPE, [(VECTOR, CHOICE)], "activation hidden"),
    (OWN | {"algo": "sac"}, SHAPE, [(VECTOR, VECTOR)], ""),
    (OWN | {"algo": "maml", "tasks": [{}]}, {"recurrent": "gru"}, [(VECTOR, VECTOR)], "recurrent"),
    ({}, SHAPE | {"normalise_obs": True}, [(IMAGE, CHOICE)], "activation hidden normalise_obs"),
    ({"algo": "sac"}, SHAPE | {"buffer": 2000}, [(IMAGE, VECTOR)], ""),
    ({}, SHAPE | {"normalise_obs": True}, [(Dict(a=IMAGE, b=VECTOR), CHOICE)], ""),
    ({}, SHAPE, [(IMAGE, CHOICE), (VECTOR, CHOICE)], ""),
    ({}, {"hidden": [], "activation": "relu"}, [(VECTOR, CHOICE)], "activation"),
    ({}, {"bptt": 4, "scale-actions": True}, [(VECTOR, CHOICE)], "bptt scale_actions"),
    ({"policy": lambda *_: torch.nn.Linear(2, 4)}, {"scale_actions": True}, [(VECTOR, VECTOR)], "scale_actions"),
    (OWN, {"scale_actions": False}, [(VECTOR, VECTOR)], ""),
    ({"algo": "sac"}, {"scale_actions": False}, [(VECTOR, VECTOR)], "scale_actions"),
    ({"policy": recurrent}, {"bptt": 4}, [(VECTOR, CHOICE)], ""),
    ({}, {"normalise_obs": "false"}, [(CHOICE, CHOICE)], ""),
    ({}, {"lr_schedule": "cosine", "anneal_lr": True, "final_lr": 0, "final_clip": 0.1}, [(VECTOR, CHOICE)], ""),
    ({}, {"lr_schedule": "cosine", "anneal_lr": False}, [(VECTOR, CHOICE)], "anneal_lr"),
    ({}, {"final_lr": 0, "anneal_lr": False}, [(VECTOR, CHOICE)], "anneal_lr"),
    ({}, {"lr_schedule": "constant", "anneal_lr": True, "final_lr": 0}, [(VECTOR, CHOICE)], "anneal_lr final_lr"),
    ({}, {"clip_schedule": "constant", "final_clip": 0.1}, [(VECTOR, CHOICE)], "final_clip"),
    ({}, {"ent_coef_schedule": "constant", "final_ent_coef": 0.1}, [(VECTOR, CHOICE)], "final_ent_coef"),
    ({}, {"ent_coef_schedule": "linear"}, [(VECTOR, CHOICE)], "ent_coef_schedule"),
]

# Every update of every algorithm that has one of these uses it.
ALWAYS_USED = """
    anneal_lr buffer cg_damping cg_rows cg_steps clip ent_coef epochs explore_share final_epsilon gae_lambda gamma
    initial_alpha inner_lr lr max_grad_norm max_kl minibatch n_step normalise_reward target_every tau updates_per_step
    vf_coef warmup clip_schedule lr_schedule target_kl
"""


def test_every_hyperparameter_has_been_considered():
    names = {field.name for algo in BUILT_IN_ALGORITHMS for field in dataclasses.fields(find_algorithm(algo).settings)}
    considered = {*ALWAYS_USED.split(), *(name for *_, unused in CASES for name in unused.split())}
    assert not names - considered, "list these here if they are always used, or give them a rule and a case"


@pytest.mark.parametrize(("settings", "chosen", "spaces", "unused"), CASES)
def test_exactly_the_unused_ones_are_named(settings, chosen, spaces, unused, caplog):
    config = resolve_training("CartPole-v1", settings | {"set": chosen}).config
    layouts = [PolicyLayouts(Spaces(describe(obs, "obs"), describe(action, "action"))) for obs, action in spaces]
    engine = engine_of(config := config.for_layouts(layouts))
    agents = engine.build_agents(config, {str(index): one for index, one in enumerate(layouts)}, {})
    warn_of_unused_hyperparameters(config, [(agent.layouts, engine.network_facts(agent)) for agent in agents.values()])
    assert sorted(re.findall(r"--set (\w+)", caplog.text)) == unused.split()
