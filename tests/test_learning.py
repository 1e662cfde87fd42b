"""The learner's maths, against known answers."""

import numpy as np
import pytest
import torch
from envs import Counter, counter
from gymnasium import spaces
from memory import MemorySampler
from torch import nn

import rollmq
from rollmq.learner.algorithms import Agent, a2c, impala, ppo
from rollmq.learner.algorithms.common import returns
from rollmq.learner.algorithms.common.on_policy import estimate_advantages
from rollmq.learner.policies.normalisation import Moments
from rollmq.learner.training.episode_statistics import EpisodeStatistics, update_statistics
from rollmq.learner.training.trainer import Trainer
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.settings import TrainSettings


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
    agent = Agent(ValueIsObs(1, 2), batch._layouts, ppo.ALGORITHM, settings)
    assert estimate_advantages(agent, batch).target[2].item() == pytest.approx(target)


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
    target, advantage = returns.vtrace(reward, value, next_value, terminated, last, gamma=0.9, lam=0.8)
    np.testing.assert_allclose([advantage, target - value], [expected, expected], atol=1e-12)


def test_vtrace_on_policy_gives_the_discounted_return():
    reward, value, end = np.array([0.0, 0, 0, 1]), np.zeros(4), np.arange(4) == 3
    target, _ = returns.vtrace(reward, value, value, end, end, weight=np.ones(4), gamma=0.9, lam=1)
    np.testing.assert_allclose(target, [0.729, 0.81, 0.9, 1])


@pytest.mark.parametrize("seed", range(10))
def test_vtrace_matches_the_papers_formula(seed):
    rng = np.random.default_rng(seed)
    (reward, value, bootstrap), rho = rng.standard_normal((3, 40)), np.minimum(rng.lognormal(size=40), 1)
    last = np.append(rng.random(39) < 0.15, True)
    terminated, next_value = last & (rng.random(40) < 0.5), np.where(last, bootstrap, np.roll(value, -1))
    discount, v = 0.9 * ~terminated, value.copy()
    for s in range(40):
        for t in range(s, s + last[s:].argmax() + 1):
            v[s] += 0.9 ** (t - s) * rho[s:t].prod() * rho[t] * (reward[t] + discount[t] * next_value[t] - value[t])
    q = reward + discount * np.where(last, bootstrap, np.roll(v, -1))
    got = returns.vtrace(reward, value, next_value, terminated, last, weight=rho, gamma=0.9, lam=1)
    np.testing.assert_allclose(got, [v, q - value], atol=1e-12)


def test_rows_of_older_weights_are_weighed_by_the_workers_logp():
    batch, module = MemorySampler(Counter, envs=1).collect(20), ValueIsObs(1, 2)  # each action had the chance 0.5
    module.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([0.1, 0.9]).log()})
    data = estimate_advantages(Agent(module, batch._layouts, ppo.ALGORITHM, ppo.Settings()), batch, lagged=True)
    np.testing.assert_allclose(data.weight, np.where(batch["action"], 1, 0.2), rtol=1e-5)
    np.testing.assert_allclose(data.logp.exp(), np.where(batch["action"], 0.9, 0.1), rtol=1e-5)


def test_returns_run_across_batches_and_restart_after_a_flush():
    sampler, scores, carried = MemorySampler(Counter, envs=2, env_args={"length": 5}), EpisodeStatistics(), {}
    for expected in ([1, 1.5, 1.75], [1.875, 1.9375, 1]):
        batch = sampler.collect(6)
        assert returns.running_returns(batch._rows, 0.5, carried).tolist() == expected * 2
        scores, metrics = update_statistics(scores, batch, 0)
    assert (metrics["mean_return"], metrics["episodes"]) == (5, 2)
    sampler.flush()
    assert update_statistics(scores, sampler.collect(10), 0)[0].returns == (5, 5, 5, 5)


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


def trainer(make, algorithm=ppo, make_policy=None, sampling=None, **settings):
    sampling = {"envs": 4, "horizon": 64} | (sampling or {})
    config = TrainerConfig(TrainSettings(**sampling), algorithm.ALGORITHM, algorithm.Settings(**settings), make_policy)
    return Trainer(MemorySampler(make, **sampling)._sampler, config, None)


def guessing(action_space, reward):
    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([1800 + self.sign * 0.01])  # hopeless without normalisation

    def step(self, action):
        return np.float32([1800]), 1000 * reward(action, self.sign), True, False, {}

    return counter(observe, step, action_space=action_space)


@pytest.mark.parametrize(
    ("algorithm", "sampling"), [(ppo, {}), (a2c, {}), (ppo, {"lag": 2}), (impala, {"stream": True})]
)
@pytest.mark.parametrize(
    "make",
    [
        guessing(spaces.Discrete(2), lambda action, sign: float(action == (sign > 0))),
        guessing(spaces.Box(-1, 1, (1,)), lambda action, sign: float(action[0] * sign > 0)),
    ],
    ids=["discrete", "box"],
)
def test_algorithms_learn_a_task_with_a_known_answer(algorithm, sampling, make):
    training = trainer(make, algorithm, sampling=sampling, lr=3e-3)
    for _ in range(40):
        training.checkpoint, metrics = training.iterate(None, 0)
        if metrics["mean_return"] > 900:
            break
    assert metrics["mean_return"] > 900


def test_under_a_lag_ppo_clips_around_its_own_weights():
    training = trainer("Pendulum-v1", sampling={"lag": 1}, epochs=1, minibatch=256, lr=0.1)
    for _ in range(3):
        training.checkpoint, metrics = training.iterate(None, 0)
    assert (metrics["clip_fraction"], metrics["max_lag"], metrics["mean_lag"]) == (0, 1, 1)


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
