"""A run's torch modules, brought back from its checkpoint: to be adapted to tasks, or for workers that run torch."""

import dataclasses
from pathlib import Path
from typing import Any

from rollmq._config.algorithm_lookup import trainer_config
from rollmq._config.loading import convert
from rollmq._config.saved import CALLABLE, read_settings
from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.storage.run_folder import read_checkpoint
from rollmq.learner.training.tasks.adaptation import adapt_to_tasks
from rollmq.learner.training.torch_engine import build_agents
from rollmq.schemas.errors import UsageError
from rollmq.schemas.run_file_names import SETTINGS
from rollmq.schemas.settings import TrainSettings
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces


class RestoredRun:
    def __init__(self, folder: Path, needed_by: str) -> None:
        """`needed_by` is the flag that asks for it."""
        stored, (checkpoint, _) = read_settings(folder), read_checkpoint(folder)
        if not checkpoint:
            raise UsageError(f"{needed_by} needs the run's checkpoint, and {folder} has none.")
        if CALLABLE in (stored["policy"], stored["algo"]):
            raise UsageError(
                f"{needed_by} cannot rebuild a Python callable's network. Train with --policy FILE.py:FACTORY."
            )
        given = convert(TrainSettings, {name: value for name, value in stored.items() if name != "env"})
        self._checkpoint = checkpoint  # which either engine can read
        self.settings = dataclasses.replace(TrainSettings(**given), device="cpu", ranks=1, engine="torch")
        try:
            self._config = trainer_config(self.settings)
        except UsageError as error:
            where = f"The run's code is named in {folder / SETTINGS}, which you may edit if it has moved"
            raise UsageError(f"{error} {where}.") from None

    def policies(self, sampler: BatchSampler) -> dict[str, Any]:
        return {name: agent.policy for name, agent in self._agents(sampler).items()}

    def adapt(self, sampler: BatchSampler, steps: int) -> None:
        """Leaves the sampler with a policy for each of its tasks."""
        if self.settings.agent_policies:
            raise UsageError("--adapt-steps needs a run with one policy, and this one has --agent-policy.")
        if not self._config.algorithm.policy_gradient:
            raise UsageError("--adapt-steps follows a policy gradient, so it needs a run of MAML, PPO, A2C or IMPALA.")
        (agent,) = self._agents(sampler).values()
        adapt_to_tasks(sampler, self._config, agent, steps)

    def _agents(self, sampler: BatchSampler) -> dict[str, Agent]:
        if sampler.spaces.policies != self._checkpoint.state.spaces.policies:
            ours, theirs = format_spaces(self._checkpoint.state.spaces), format_spaces(sampler.spaces)
            raise UsageError(f"The policy was made for other spaces. It has {ours}; the env has {theirs}.")
        return build_agents(self._config, sampler.layouts, self._checkpoint.tensors)
