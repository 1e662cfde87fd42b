"""Adapts a trained policy to each task, as MAML's inner loop does."""

from rollmq.learner.algorithms import maml
from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.training.seed_sequences import SeedFor
from rollmq.learner.training.torch_engine import seeded_torch
from rollmq.learner.training.trainer_config import TrainerConfig


def adapt_to_tasks(sampler: BatchSampler, config: TrainerConfig, agent: Agent, steps: int) -> None:
    """Leaves the sampler with a policy for each of its tasks."""
    # A run that was trained for adaptation has its own step size and discount.
    settings = config.hyperparameters if hasattr(config.hyperparameters, "inner_lr") else maml.Settings()
    tasks = len(sampler.progress.tasks)
    policies: list = [agent.policy] * tasks
    for step in range(steps):
        (batch,) = sampler.collect(sampler.request(episodes=maml.EPISODES_PER_TASK * tasks)).values()
        with seeded_torch(config, SeedFor.ADAPTATION, step):
            policies = maml.adapt(agent, batch, settings, policies)
        sampler.publish(policies)
