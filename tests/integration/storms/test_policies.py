"""Policies that run in torch, and the exploration of DQN and SAC, in a storm."""

import dataclasses

import numpy as np
import pytest

import rollmq
from rollmq._api.loaded_policy import LoadedPolicy
from rollmq.learner.algorithms import dqn, sac
from rollmq.learner.export import module_validation
from support.memory_fleet import STORM, MemorySampler, fingerprint
from support.storms import check_fast_path, check_storms
from support.training import trainer

SMALL = {"hidden": (16,), "minibatch": 32, "warmup": 0, "updates_per_step": 0.1}


def test_a_storm_changes_no_byte_of_what_torch_samples():
    calm, stormy = (
        MemorySampler("Pendulum-v1", envs=21, worker_device="cpu", **fleet)
        for fleet in ({}, {"workers": 3, "faults": dataclasses.replace(STORM, crash=0.1)})
    )
    policy = rollmq.Policy(calm.observation_space, calm.action_space, recurrent="gru")
    for _ in range(3):
        module_validation.perturb(policy, np.random.default_rng(0))
        calm.publish(policy), stormy.publish(policy)
        assert fingerprint(calm.collect(210)) == fingerprint(stormy.collect(210))
    assert stormy.fleet.crashes


@pytest.mark.parametrize(("env", "algorithm"), [("CartPole-v1", dqn), ("Pendulum-v1", sac)])
def test_exploration_belongs_to_the_slot(env, algorithm):
    training = trainer(env, algorithm, **SMALL)
    training.checkpoint, _ = training.iterate(None, 0.1)
    fleets = check_storms(env, [{"policy": LoadedPolicy(*training.graphs().values())}, *[{"steps": 60}] * 8])
    check_fast_path(fleets, killed=False)
