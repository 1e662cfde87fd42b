"""Adapting a saved policy to new tasks, as MAML's inner loop does."""

import dataclasses
from pathlib import Path
from typing import Any

from rollmq._recipes import MAML_EPISODES_PER_TASK, recipe_for
from rollmq._sampler import Sampler
from rollmq._settings import TrainSettings, convert
from rollmq._stored import CALLABLE
from rollmq.learner.algorithms import maml
from rollmq.learner.folder import read_checkpoint
from rollmq.learner.trainer import build_agents, repeatable
from rollmq.schemas.errors import UsageError


def adapt(sampler: Sampler, folder: Path, stored: dict[str, Any], tasks: int, steps: int) -> None:
    """Leaves the sampler with an adapted policy for each task."""
    checkpoint, _ = read_checkpoint(folder)
    if not checkpoint:
        raise UsageError(f"--adapt-steps needs the run's checkpoint, and {folder} has none.")
    if stored["agent_policies"]:
        raise UsageError("--adapt-steps needs a run with one policy, and this one has --agent-policy.")
    if stored["policy"] == CALLABLE:
        raise UsageError(
            "--adapt-steps cannot rebuild a Python callable's network. Train with --policy FILE.py:FACTORY."
        )
    if stored["algo"] not in ("maml", "ppo", "a2c", "impala"):
        raise UsageError("--adapt-steps follows a policy gradient, so it needs a run of MAML, PPO, A2C or IMPALA.")
    given = convert(TrainSettings, {name: value for name, value in stored.items() if name != "env"})
    recipe = recipe_for(dataclasses.replace(TrainSettings(**given), device="cpu"))
    layouts = dict(zip(sampler._spec.policy_names, sampler._collector.coordinator.layouts, strict=True))
    (agent,) = build_agents(recipe, layouts, checkpoint.tensors).values()
    settings = recipe.settings if stored["algo"] == "maml" else maml.Settings()
    policies: list = [agent.policy] * tasks
    for step in range(steps):
        batch = sampler.collect(episodes=MAML_EPISODES_PER_TASK * tasks)
        with repeatable(recipe, 3, step):
            policies = maml.adapt(agent, batch, settings, policies)
        sampler.publish(policies)
