"""MAML's gradients, against finite differences."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import rollmq
from rollmq.learner.algorithms import maml
from rollmq.learner.algorithms.common.interface import Context
from rollmq.learner.training.torch_engine import build_agents
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.settings import TrainSettings
from support.memory_fleet import MemorySampler
from support.paths import ROOT, SUPPORT

NAVIGATION, BANDIT = f"{ROOT}/examples/navigation.py:Navigation", f"{SUPPORT}/envs/tasks.py:Bandit"
SETTINGS = maml.Settings(hidden=(6,), activation="tanh", cg_damping=0.0, cg_rows=1000)


class Problem:
    """A small policy with a batch before and a batch after adaptation, on two tasks."""

    def __init__(self):
        self.sampler = MemorySampler(NAVIGATION, envs=4, max_episode_steps=15)
        self.sampler.publish(tasks=[{"goal": [0.5, 0.1]}, {"goal": [-0.2, -0.4]}])
        assert self.sampler.action_space.shape == (2,)
        self.agent = build_agents(
            TrainerConfig(TrainSettings(), maml.ALGORITHM, SETTINGS), self.sampler._sampler.layouts, {}
        )["default"]
        self.batch = self.sample(self.agent.policy)
        self.adapted = maml.adapt(self.agent, self.batch, SETTINGS, [self.agent.policy] * 2)
        halves = (maml._by_task(self.agent, batch, SETTINGS, 2) for batch in (self.batch, self.sample(self.adapted)))
        self.pairs = list(zip(*halves, strict=True))
        self.start = parameters_to_vector(self.agent.weights).detach()
        self.loss, self.gradient, self.old = maml.meta_gradient(self.agent, self.pairs, SETTINGS.inner_lr)

    def sample(self, policies):
        self.sampler.publish(policies)
        return self.sampler.collect(episodes=8)

    def measure(self, step):
        """The loss and the divergence after this step, found without any second derivative."""
        vector_to_parameters(self.start + step, self.agent.weights)
        found = maml._measure(self.agent, self.pairs, self.old, SETTINGS.inner_lr)
        vector_to_parameters(self.start.clone(), self.agent.weights)
        return found

    def directions(self):
        vectors = torch.randn(5, len(self.start), generator=torch.Generator().manual_seed(0))
        return vectors / vectors.norm(dim=1, keepdim=True)


def test_the_gradient_is_second_order():
    problem, h = Problem(), 0.01
    directions = problem.directions()
    slopes = [(problem.measure(h * v)[0] - problem.measure(-h * v)[0]) / (2 * h) for v in directions]
    assert (directions @ problem.gradient).tolist() == pytest.approx(slopes, abs=1e-4)
    agent, module, first_order = problem.agent, problem.agent.policy.module, 0
    for before, after in problem.pairs:
        weights = maml.inner_step(agent, module, before, SETTINGS.inner_lr, second_order=False)
        loss = maml._surrogate(agent, maml._params(agent, module, weights, after.inputs), after)
        first_order += maml._flat_gradient(loss, agent.weights) / 2
    assert (directions @ first_order).tolist() != pytest.approx(slopes, abs=1e-3)


def test_the_curvature_is_that_of_the_adapted_policies_divergence():
    problem, h = Problem(), 0.1
    product = maml._curvature(problem.agent, problem.pairs, problem.adapted, SETTINGS, np.random.default_rng(0))
    found = [(v @ product(v)).item() for v in problem.directions()]
    wanted = [(problem.measure(h * v)[1] + problem.measure(-h * v)[1]) / h**2 for v in problem.directions()]
    assert found == pytest.approx(wanted, rel=0.01)


def test_workers_play_the_adapted_policies():
    problem = Problem()
    for (_, after), distribution in zip(problem.pairs, problem.old, strict=True):
        assert torch.allclose(distribution.log_prob(after.inputs.action[0]), after.logp, atol=1e-5)


def test_an_update_stays_in_the_trust_region():
    problem, settings = Problem(), maml.Settings(cg_rows=10, max_kl=0.002)
    metrics = maml.update(
        problem.agent, problem.batch, settings, Context(0, np.random.default_rng(0), 2, problem.sample)
    )
    assert 0 < metrics["approx_kl"] < 0.002
    assert not torch.equal(parameters_to_vector(problem.agent.weights), problem.start)


def test_conjugate_gradient():
    matrix = torch.tensor([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]])
    solution = torch.tensor([1.0, -2, 3])
    assert torch.allclose(maml.conjugate_gradient(matrix.mv, matrix @ solution, 3), solution, atol=1e-5)
    assert maml.conjugate_gradient(matrix.mv, torch.zeros(3), 3).tolist() == [0, 0, 0]


def test_maml_needs_tasks():
    with pytest.raises(rollmq.UsageError, match="maml needs --tasks"):
        rollmq.train(BANDIT, algo="maml")
