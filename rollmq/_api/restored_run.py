"""A run's torch modules, brought back from its checkpoint: for the user, to adapt to tasks, or for torch's workers."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from torch import nn

from rollmq._api.live_runs import bring_up_to_date, resting_run
from rollmq._config.algorithm_lookup import trainer_config
from rollmq._config.loading import convert
from rollmq._config.saved import CALLABLE, read_settings
from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.storage.run_folder import read_weights
from rollmq.learner.training.tasks.adaptation import adapt_to_tasks
from rollmq.learner.training.torch_engine import build_agents
from rollmq.schemas.errors import UsageError, suggest
from rollmq.schemas.rows import policy_layouts
from rollmq.schemas.run_file_names import SETTINGS
from rollmq.schemas.settings import TrainSettings
from rollmq.schemas.spaces.gymnasium_spaces import format_spaces


def load_module(path: str | os.PathLike, policy: str | None = None, *, factory: Any = None) -> nn.Module:
    """A run's torch module, which normalises observations as training did. `policy` names one of several.

    `factory` is for a run whose `policy` setting was a Python callable, which its folder cannot name.
    """
    folder = Path(path).expanduser()
    bring_up_to_date(folder)
    modules = RestoredRun(folder, "`load_module`", factory).modules()
    if policy not in modules and (policy or len(modules) > 1):
        problem = f"has no policy {policy!r}" if policy else "has a policy for each kind of agent, so name one"
        raise UsageError(f"{path} {problem}. {suggest(policy or '', modules)}")
    return modules[policy or next(iter(modules))].eval()


class RestoredRun:
    def __init__(self, folder: Path, needed_by: str, factory: Any = None) -> None:
        """`needed_by` is the flag that asks for it."""
        stored, checkpoint = read_settings(folder), read_weights(folder, needed_by)
        if run := resting_run(folder):
            stored |= {"policy": run.settings.policy, "algo": run.settings.algo}
        stored["policy"] = factory or stored["policy"]
        if CALLABLE in (stored["policy"], stored["algo"]):
            raise UsageError(
                f"{needed_by} cannot rebuild a Python callable's network. Train with --policy FILE.py:FACTORY, "
                "or give `load_module` the callable as `factory`."
            )
        given = convert(TrainSettings, {name: value for name, value in stored.items() if name != "env"})
        self._checkpoint = checkpoint  # which either engine can read
        self.settings = dataclasses.replace(TrainSettings(**given), device="cpu", ranks=1, engine="torch")
        try:
            self._config = trainer_config(self.settings)
        except UsageError as error:
            where = f"The run's code is named in {folder / SETTINGS}, which you may edit if it has moved"
            raise UsageError(f"{error} {where}.") from None

    def modules(self) -> dict[str, nn.Module]:
        spaces = self._checkpoint.state.spaces
        layouts = dict(zip(sorted(spaces.policies), policy_layouts(spaces, self.settings.spec()), strict=True))
        agents = build_agents(self._config, layouts, self._checkpoint.tensors)
        return {name: agent.policy for name, agent in agents.items()}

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
