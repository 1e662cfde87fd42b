"""A run's torch modules, brought back from its checkpoint: to be adapted to tasks, or for workers that run torch."""

import dataclasses
from pathlib import Path
from typing import Any

from rollmq._gathering import convert
from rollmq._recipes import MAML_EPISODES_PER_TASK, recipe_for
from rollmq._sampler import Sampler
from rollmq._settings import TrainSettings
from rollmq._stored import CALLABLE, read_settings
from rollmq.learner.agent import Agent
from rollmq.learner.algorithms import maml
from rollmq.learner.folder import read_checkpoint
from rollmq.learner.trainer import build_agents, repeatable
from rollmq.schemas.errors import UsageError
from rollmq.schemas.runs import SETTINGS
from rollmq.schemas.spaces import show


class Restored:
    """`need` is the flag that asks for it."""

    def __init__(self, folder: Path, need: str) -> None:
        stored, (checkpoint, _) = read_settings(folder), read_checkpoint(folder)
        if not checkpoint:
            raise UsageError(f"{need} needs the run's checkpoint, and {folder} has none.")
        if CALLABLE in (stored["policy"], stored["algo"]):
            raise UsageError(f"{need} cannot rebuild a Python callable's network. Train with --policy FILE.py:FACTORY.")
        given = convert(TrainSettings, {name: value for name, value in stored.items() if name != "env"})
        self._checkpoint, self.settings = checkpoint, dataclasses.replace(TrainSettings(**given), device="cpu", ranks=1)
        try:
            self._recipe = recipe_for(self.settings)
        except UsageError as error:
            where = f"The run's code is named in {folder / SETTINGS}, which you may edit if it has moved"
            raise UsageError(f"{error} {where}.") from None

    def policies(self, sampler: Sampler) -> dict[str, Any]:
        return {name: agent.policy for name, agent in self._agents(sampler).items()}

    def _agents(self, sampler: Sampler) -> dict[str, Agent]:
        ours = self._checkpoint.state.spaces
        if sampler._spaces.policies != ours.policies:
            theirs = show(sampler._spaces)
            raise UsageError(f"The policy was made for other spaces. It has {show(ours)}; the env has {theirs}.")
        return build_agents(self._recipe, sampler._layouts, self._checkpoint.tensors)

    def adapt(self, sampler: Sampler, tasks: int, steps: int) -> None:
        """Leaves the sampler with a policy for each task, adapted as MAML's inner loop does."""
        if self.settings.agent_policies:
            raise UsageError("--adapt-steps needs a run with one policy, and this one has --agent-policy.")
        if self.settings.algo not in ("maml", "ppo", "a2c", "impala"):
            raise UsageError("--adapt-steps follows a policy gradient, so it needs a run of MAML, PPO, A2C or IMPALA.")
        (agent,) = self._agents(sampler).values()
        settings = self._recipe.settings if self.settings.algo == "maml" else maml.Settings()
        policies: list = [agent.policy] * tasks
        for step in range(steps):
            batch = sampler.collect(episodes=MAML_EPISODES_PER_TASK * tasks)
            with repeatable(self._recipe, 3, step):
                policies = maml.adapt(agent, batch, settings, policies)
            sampler.publish(policies)
