"""Trainers on an in-memory fleet, and readers of a run's folder."""

import json
from pathlib import Path

import numpy as np

from rollmq.learner.algorithms import ppo
from rollmq.learner.storage.run_folder import read_checkpoint
from rollmq.learner.training.trainer import Trainer
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.settings import TrainSettings
from support.envs.single_agent import counter
from support.memory_fleet import MemorySampler


def trainer(make, algorithm=ppo, make_policy=None, sampling=None, **settings):
    sampling = {"envs": 4, "horizon": 64} | (sampling or {})
    config = TrainerConfig(
        TrainSettings(engine="torch", **sampling), algorithm.ALGORITHM, algorithm.Settings(**settings), make_policy
    )
    return Trainer(MemorySampler(make, engine="torch", **sampling)._sampler, config, None)


def guessing(action_space, reward):
    def observe(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([1800 + self.sign * 0.01])  # hopeless without normalisation

    def step(self, action):
        return np.float32([1800]), 1000 * reward(action, self.sign), True, False, {}

    return counter(observe, step, action_space=action_space)


def metrics(folder):
    path = Path(folder) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def untimed_metrics(folder):
    return [line | {"steps_per_second": 0} for line in metrics(folder)]


def goals_played(folder):
    """An episode of the tasks' Echo earns ten times its goal, and at most 0.1 more."""
    return [[round(value / 10) for value in line["task_returns"]] for line in metrics(folder)]


def saved_weights(folder):
    """The agents' tensors in a run's last checkpoint."""
    return {key: value for key, value in read_checkpoint(Path(folder))[0].tensors.items() if "/agent/" in key}
