"""DQN and SAC, against known answers."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollmq
from rollmq._api.loaded_policy import LoadedPolicy
from rollmq.learner.algorithms import dqn, sac
from support.envs.batched import Masked, vector
from support.envs.single_agent import Counter, counter
from support.training import guessing, trainer

SMALL = {"hidden": (16,), "minibatch": 32, "warmup": 0, "updates_per_step": 0.1}


@pytest.mark.parametrize(
    ("online", "mask", "target"),
    [([10, 2], [False, True], 1.8), ([10, 2], [True, True], 9), ([1, 3], [True, True], 1.8)],
)
def test_the_dqn_target_skips_masked_actions_and_lets_the_other_network_choose(online, mask, target):
    tensors = {
        "online": torch.tensor([online]).float(),
        "target": torch.tensor([[10.0, 2]]),
        "mask": torch.tensor([mask]),
    }
    assert dqn.double_targets(torch.zeros(1), torch.tensor([0.9]), **tensors).item() == pytest.approx(target)


@pytest.mark.parametrize(("env", "size"), [(Masked, 1), (partial(Masked, in_obs=True), 1), (vector(env=Masked), 2)])
def test_dqn_explores_within_the_mask_and_knows_the_next_one_at_a_cut(env, size):
    training = trainer(env, dqn, sampling={"envs_per_instance": size}, n_step=1, **SMALL)
    for _ in range(2):
        training.checkpoint, _ = training.iterate(None, 0.1)
        (batch,), (buffer,) = training.batches.values(), training.replay_buffers.values()
        going = ~batch["terminated"]
        assert (batch["action"] == batch["t"] % 3).all()
        assert (batch["next_action_mask"] == np.eye(3, dtype=bool)[(batch["t"] + 1) % 3])[going].all()
    drawn = buffer.sample(5000, np.random.default_rng(0))
    assert (drawn.next_mask.argmax(1) == (drawn.action[0] + 1) % 3)[drawn.discount > 0].all()


def test_dqn_learns_the_true_values():
    training = trainer(
        Counter,
        dqn,
        **SMALL | {"updates_per_step": 0.5, "activation": "tanh"},
        gamma=0.5,
        lr=0.01,
        n_step=2,
        target_every=20,
    )
    for _ in range(5):
        training.checkpoint, _ = training.iterate(None, 0)
    values = training.agents["default"].policy(torch.arange(4.0)[:, None]).detach()
    np.testing.assert_allclose(values.T, [[1.875, 1.75, 1.5, 1]] * 2, atol=0.1)


def test_epsilon_falls_on_schedule_and_is_the_chance_of_a_random_action():
    env = counter(action_space=spaces.Discrete(4, start=2))
    training = trainer(env, dqn, **SMALL, lr=0, final_epsilon=0.2, explore_share=0.5)
    for progress, epsilon in ((0.25, 1), (0.9, 0.6), (0.9, 0.2)):  # an update sets the next batch's
        training.checkpoint, _ = training.iterate(None, progress)
        (batch,), policy = training.batches.values(), LoadedPolicy(*training.graphs().values())
        best = batch["action"] == policy.act(batch["obs"])
        np.testing.assert_allclose(np.exp(batch["logp"]), epsilon / 4 + (1 - epsilon) * best, rtol=1e-5)
        assert best.mean() == pytest.approx(1 - 0.75 * epsilon, abs=0.08)
    assert (policy.act(np.ones((2000, 1)), deterministic=False) == policy.act([1])).mean() == pytest.approx(
        0.85, abs=0.05
    )


def test_sacs_density_is_that_of_a_tanh_of_a_gaussian_in_the_learner_and_in_the_workers():
    mean, log_std, noise = torch.randn(3, 50, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
    action, logp = sac.squashed_sample(mean, log_std, noise)
    reference = torch.distributions.TransformedDistribution
    tanh, normal = torch.distributions.TanhTransform(), torch.distributions.Normal
    torch.testing.assert_close(logp, reference(normal(mean, log_std.exp()), tanh).log_prob(action).sum(1))

    training = trainer(counter(action_space=spaces.Box(2, 8, (1,))), sac, **SMALL, lr=0.01)
    training.checkpoint, _ = training.iterate(None, 0)
    training.sampler.publish(policy := training.agents["default"].policy)
    data = training.sampler.collect(training.sampler.request(400))["default"].to_torch()
    mean, log_std = policy(data["obs"]).detach().split(1, 1)
    scaled = reference(normal(mean, log_std.exp()), [tanh, torch.distributions.AffineTransform(5, 3)])
    torch.testing.assert_close(data["logp"], scaled.log_prob(data["action"]).sum(1), atol=2e-3, rtol=0)
    loaded = LoadedPolicy(*training.graphs().values())
    np.testing.assert_allclose(loaded.act(data["obs"].numpy()), 5 + 3 * mean.tanh(), rtol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        (dqn, guessing(spaces.Discrete(2), lambda action, sign: float(action == (sign > 0)))),
        (
            sac,
            guessing(
                spaces.Dict(a=spaces.Box(0, 4, (1,))), lambda action, sign: float((action["a"][0] - 2) * sign > 0)
            ),
        ),
    ],
    ids=["dqn", "sac"],
)
def test_they_learn_a_task_with_a_known_answer(algorithm, make):
    training = trainer(make, algorithm, **SMALL, lr=0.02, normalise_obs=True)
    for _ in range(40):
        training.checkpoint, metrics = training.iterate(None, 1)
        if metrics["mean_return"] > 900:
            break
    assert metrics["mean_return"] > 900


@pytest.mark.parametrize("sampling", [{}, {"lag": 2}, {"stream": True}])
def test_the_ratio_of_updates_to_steps_holds(sampling):
    training, rows = trainer(Counter, dqn, sampling=sampling, **SMALL | {"warmup": 300, "updates_per_step": 0.03}), 0
    for index in range(6):
        training.checkpoint, metrics = training.iterate(None, 0)
        rows += len(training.batches["default"])
        for _ in range(30 * (index % 2)):  # now the learner is the slow side
            training.sampler.collector.tick()
    (agent,) = training.agents.values()
    steps = agent.optimiser.state[agent.weights[0]]["step"].item()
    assert steps == metrics["updates"] == math.floor(0.03 * (rows - 300)) and rows == metrics["steps"]


@pytest.mark.parametrize(
    ("env", "algorithm", "settings", "message"),
    [
        ("CartPole-v1", sac, {}, r"SAC needs continuous actions.*Discrete\(2\)"),
        (counter(action_space=spaces.Box(0, np.inf, (1,))), sac, {}, "finite bounds"),
        ("Pendulum-v1", dqn, {}, "DQN needs Discrete actions"),
        (Counter, dqn, {"buffer": 10, "warmup": 11}, "warm-up of 11 steps is above the buffer's size of 10"),
        (Counter, dqn, {"buffer": 10**13}, r"needs 260,000\.0 GB, and this machine has"),
        (Counter, dqn, {"recurrent": "gru"}, "keeps no recurrent state"),
    ],
)
def test_what_makes_no_sense_is_refused_at_the_start(env, algorithm, settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        trainer(env, algorithm, **settings)
