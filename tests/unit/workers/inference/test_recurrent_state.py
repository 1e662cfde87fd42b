"""A recurrent policy's state is the same in worker and learner, across cuts and rewinds."""

from functools import partial

import numpy as np
import pytest
import torch

import rollmq
from rollmq.learner.algorithms import ppo
from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.algorithms.common.hyperparameters import ActorCriticSettings
from rollmq.learner.algorithms.common.on_policy import estimate_advantages, evaluate_actions
from support.envs.batched import Counter
from support.envs.kinds import ENV_KINDS
from support.memory_fleet import MemorySampler, fingerprint
from support.policies import policy_graph, sensitive_policy


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("kind", ENV_KINDS)
def test_the_state_runs_on_across_cuts_and_resets_with_the_episode(kind, cell):
    env, settings = ENV_KINDS[kind]
    sampler = MemorySampler(env, envs=2, **settings)
    policy, states, continued = sensitive_policy(sampler, recurrent=cell), {}, 0
    learning = ActorCriticSettings(normalise_obs=False, bptt=3)
    agent = Agent(policy, sampler._sampler.collector.coordinator.membership.layouts[0], ppo.ALGORITHM, learning)
    for _ in range(4):
        sampler.publish(policy)
        batch = sampler.collect(2 * 5)
        data = batch.to_torch()
        agents = batch["agent"] if "agent" in batch else [""] * len(batch)
        for row, key in enumerate(zip(batch["slot"], agents, batch["episode"], strict=True)):
            state = states.get(key, torch.zeros(1, policy.state_size))
            np.testing.assert_allclose(batch["state"][row], state[0], atol=1e-5)
            with torch.no_grad():
                params, _, states[key] = policy(data["obs"][[row]], state)
            assert policy.distribution(params).log_prob(data["action"][[row]]) == pytest.approx(
                batch["logp"][row], abs=1e-4
            )
        continued += batch["t"][0] > 0
        experience = estimate_advantages(agent, batch)
        rows, logp, _, _ = evaluate_actions(agent, experience, np.arange(len(experience.starts)))
        assert sorted(rows.tolist()) == list(range(len(batch)))
        np.testing.assert_allclose(logp.detach(), batch["logp"][rows], atol=1e-4)
    assert continued


@pytest.mark.parametrize("before", [None, "lstm"])
def test_another_kind_of_network_starts_blank_in_mid_episode_after_a_rewind_too(before):
    sampler = MemorySampler(partial(Counter, 1000), envs=2)
    sampler.publish(before and sensitive_policy(sampler, recurrent=before))
    sampler.collect(10)
    sampler.publish(sensitive_policy(sampler, recurrent="gru"))
    snapshot, first = sampler._sampler.progress, sampler.collect(10)
    assert not first["state"][first["t"] == 5].any() and first["state"][first["t"] > 5].all()
    sampler._sampler.rewind(snapshot)
    assert fingerprint(sampler.collect(10)) == fingerprint(first)


def test_a_loaded_policy_remembers_until_it_is_reset(tmp_path):
    sampler = MemorySampler(partial(Counter, 8), envs=1)
    sampler.publish(graph := policy_graph(sampler, recurrent="lstm"))
    batch = sampler.collect(episodes=4, deterministic=True)
    (tmp_path / "p.onnx").write_bytes(graph._data)
    policy = rollmq.load(tmp_path / "p.onnx")
    for obs, t, action, state in zip(*(batch[name] for name in ("obs", "t", "action", "state")), strict=True):
        if t == 0:
            policy.reset()
        assert t == 0 or np.array_equal(policy._state[0], state)
        assert policy.act(obs) == action
