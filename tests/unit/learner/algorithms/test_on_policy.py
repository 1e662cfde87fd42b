"""PPO, A2C and IMPALA, against known answers."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollmq
from rollmq.learner.algorithms import Agent, a2c, impala, ppo
from rollmq.learner.algorithms.common.on_policy import estimate_advantages
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler
from support.training import guessing, trainer


class ValueIsObs(nn.Linear):
    def forward(self, obs):
        return super().forward(obs), obs[:, 0]


@pytest.mark.parametrize(
    ("env", "steps", "target"),
    [({"max_episode_steps": 3}, 4, 3.7), ({"env_args": {"length": 3}}, 4, 1.0), ({}, 3, 3.7)],
    ids=["time limit", "terminated", "cut at the batch's end"],
)
def test_the_target_bootstraps_from_the_final_observation_unless_it_terminated(env, steps, target):
    batch = MemorySampler(Counter, envs=1, **env).collect(steps)
    settings = ppo.Settings(gamma=0.9, normalise_obs=False, normalise_reward=False)
    agent = Agent(ValueIsObs(1, 2), batch._layouts, ppo.ALGORITHM, settings)
    assert estimate_advantages(agent, batch).target[2].item() == pytest.approx(target)


def test_rows_of_older_weights_are_weighed_by_the_workers_logp():
    batch, module = MemorySampler(Counter, envs=1).collect(20), ValueIsObs(1, 2)  # each action had the chance 0.5
    module.load_state_dict({"weight": torch.zeros(2, 1), "bias": torch.tensor([0.1, 0.9]).log()})
    data = estimate_advantages(Agent(module, batch._layouts, ppo.ALGORITHM, ppo.Settings()), batch, lagged=True)
    np.testing.assert_allclose(data.weight, np.where(batch["action"], 1, 0.2), rtol=1e-5)
    np.testing.assert_allclose(data.logp.exp(), np.where(batch["action"], 0.9, 0.1), rtol=1e-5)


def test_the_clipped_loss():
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, 1.0, -1.0, -1.0])
    assert ppo.clipped_loss(ratio, advantage, 0.2).item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4)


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
