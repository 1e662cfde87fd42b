"""The learner's maths, against known answers."""

import numpy as np
import pytest
import torch
from envs import Counter, counter
from gymnasium import spaces
from memory import MemorySampler
from torch import nn

import rollmq
from rollmq.learner import returns
from rollmq.learner.agent import Agent
from rollmq.learner.algorithms import a2c, ppo
from rollmq.learner.normalise import Moments
from rollmq.learner.scores import Scores, score
from rollmq.learner.trainer import Recipe, Trainer


class ValueIsObs(nn.Linear):
    def forward(self, obs):
        return super().forward(obs), obs[:, 0]


@pytest.mark.parametrize(
    ("env", "steps", "target"),
    [({"max_episode_steps": 3}, 4, 3.7), ({"env_args": {"length": 3}}, 4, 1.0), ({}, 3, 3.7)],
    ids=["time limit", "terminated", "cut at the border"],
)
def test_the_target_bootstraps_from_the_final_observation_unless_it_terminated(env, steps, target):
    batch = MemorySampler(Counter, envs=1, **env).collect(steps)
    settings = ppo.Settings(gamma=0.9, normalise_obs=False, normalise_reward=False)
    agent = Agent(ValueIsObs(1, 2), batch._layouts, settings, ppo.optimiser, "cpu")
    assert agent.experience(batch).target[2].item() == pytest.approx(target)


@pytest.mark.parametrize("seed", range(20))
def test_advantages_match_the_formula(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 70)
    reward, value, next_value = rng.standard_normal((3, count))
    last = np.append(rng.random(count - 1) < rng.random() * 0.3, True)
    terminated = last & (rng.random(count) < 0.5)
    expected = np.zeros(count)
    for i in range(count):
        for j in range(i, i + last[i:].argmax() + 1):
            expected[i] += (0.9 * 0.8) ** (j - i) * (reward[j] + 0.9 * next_value[j] * (not terminated[j]) - value[j])
    np.testing.assert_allclose(
        returns.advantages(reward, value, next_value, terminated, last, gamma=0.9, lam=0.8), expected
    )


def test_returns_run_across_batches_and_restart_after_a_flush():
    sampler, scores, carried = MemorySampler(Counter, envs=2, env_args={"length": 5}), Scores(), {}
    for expected in ([1, 1.5, 1.75], [1.875, 1.9375, 1]):
        batch = sampler.collect(6)
        assert returns.sum_forward(batch._rows, batch["reward"], 0.5, carried).tolist() == expected * 2
        scores, metrics = score(scores, batch, 0)
    assert (metrics["mean_return"], metrics["episodes"]) == (5, 2)
    sampler.flush()
    assert score(scores, sampler.collect(10), 0)[0].returns == (5, 5, 5, 5)


def test_the_variance_stays_right_for_a_large_mean_with_a_tiny_spread():
    values = (1800 + np.random.default_rng(0).standard_normal((5000, 2)) * 1e-3).astype(np.float32)
    moments = Moments((2,))
    for part in np.array_split(values, 37):
        moments.update(part)
    np.testing.assert_allclose(moments.variance, values.astype(np.float64).var(0), rtol=1e-6)
    assert moments(torch.from_numpy(values)).std().item() == pytest.approx(1, abs=0.02)


def test_the_clipped_loss():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, 1.0, -1.0, -1.0])
    assert ppo.clipped_loss(ratio, advantage, 0.2).item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4)


def trainer(make, algorithm=ppo, make_policy=None, **settings):
    recipe = Recipe(algorithm, algorithm.Settings(**settings), make_policy, batch_steps=256)
    return Trainer(MemorySampler(make, envs=4), recipe, None)


def guessing(action_space, reward):
    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([1800 + self.sign * 0.01])  # hopeless without normalisation

    def step(self, action):
        return np.float32([1800]), 1000 * reward(action, self.sign), True, False, {}

    return counter(observe, step, action_space=action_space)


@pytest.mark.parametrize("algorithm", [ppo, a2c])
@pytest.mark.parametrize(
    "make",
    [
        guessing(spaces.Discrete(2), lambda action, sign: float(action == (sign > 0))),
        guessing(spaces.Box(-1, 1, (1,)), lambda action, sign: float(action[0] * sign > 0)),
    ],
    ids=["discrete", "box"],
)
def test_algorithms_learn_a_task_with_a_known_answer(algorithm, make):
    training = trainer(make, algorithm, lr=3e-3)
    for _ in range(40):
        training.checkpoint, metrics = training.iterate(None, 0)
        if metrics["mean_return"] > 900:
            break
    assert metrics["mean_return"] > 900


def test_the_learner_sees_the_logp_that_the_worker_saw():
    training = trainer("Pendulum-v1", epochs=1, minibatch=256)
    for _ in range(3):
        training.checkpoint, metrics = training.iterate(None, 0)
        assert abs(metrics["approx_kl"]) < 1e-6 and metrics["clip_fraction"] == 0 and metrics["max_lag"] == 0


def test_a_loss_that_is_not_finite_stops_before_the_weights_change():
    class Exploding(nn.Linear):
        def forward(self, obs):
            return super().forward(obs), super().forward(obs)[:, 0] * 1e30

    training = trainer(Counter, make_policy=lambda obs, action: Exploding(1, 2))
    before = training.graphs()
    with pytest.raises(rollmq.Error, match="The loss is inf"):
        training.iterate(None, 0)
    assert training.graphs() == before
