"""The native engine as the trainer sees it. Its checkpoints have the same tensors as the torch engine's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollmq.learner.algorithms import Algorithm, Batch, ReplaySettings, SamplingNeeds, defaults
from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.native import off_policy, on_policy
from rollmq.learner.native.agent import POLICY, NativeAgent, views
from rollmq.learner.training.engine import MakeContext, NetworkFacts
from rollmq.learner.training.seed_sequences import SeedFor
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.batch import rows_of
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import PolicyLayouts

_PARTS: dict[str, tuple[type, Any, Any]] = {
    "ppo": (defaults.PPO, on_policy.prepare, on_policy.ppo),
    "a2c": (defaults.A2C, on_policy.prepare_a2c, on_policy.a2c),
    "impala": (defaults.IMPALA, on_policy.prepare, on_policy.impala),
    "dqn": (defaults.DQN, off_policy.prepare_dqn, off_policy.dqn),
    "sac": (defaults.SAC, off_policy.prepare_sac, off_policy.sac),
}


def native_algorithm(name: str) -> Algorithm:
    settings, prepare, update = _PARTS[name]
    sampling = SamplingNeeds(replay_buffer=issubclass(settings, ReplaySettings))
    return Algorithm(
        settings=settings, prepare=prepare, update=update, sampling=sampling, presets=defaults.PRESETS[name]
    )


def build_agents(
    config: TrainerConfig, layouts: Mapping[str, PolicyLayouts], tensors: Mapping[str, np.ndarray]
) -> dict[str, NativeAgent]:
    chosen, rng = config.hyperparameters, np.random.default_rng([config.settings.seed, SeedFor.INITIAL_WEIGHTS])
    threads, critic_only = config.settings.threads, config.settings.critic_only
    agents = {name: NativeAgent(own, chosen, threads, rng, critic_only) for name, own in layouts.items()}
    for agent in agents.values():
        assert config.algorithm.prepare
        config.algorithm.prepare(agent, chosen)
        if config.algorithm.sampling.replay_buffer:
            agent.replay_buffer = ReplayBuffer(agent.layouts, chosen.buffer, len(layouts))
    if tensors:
        load_agents(agents, tensors)
    return agents


def update(config: TrainerConfig, agent: NativeAgent, batch: Batch, context: MakeContext, *counters: int) -> dict:
    rng = np.random.default_rng([config.settings.seed, SeedFor.UPDATE, *counters])
    metrics = dict(config.algorithm.update(agent, batch, config.hyperparameters, context(rng)) or {})
    agent.update_statistics(rows_of(batch).obs)  # afterwards, so that the update saw them as the workers did
    return metrics


def inexact_causes(agent: NativeAgent) -> list[str]:
    return []


def agent_tensors(agents: Mapping[str, NativeAgent]) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for name, agent in agents.items():
        found |= {key: value.copy() for key, value in _state(name, agent, agent.steps).items()}
        if agent.steps:
            step = np.array(agent.steps, np.float32 if agent.steps < 1 << 24 else np.float64)
            found |= {f"{name}/optimiser/{index}/step": step for index in range(len(agent.places))}
        if buffer := agent.replay_buffer:
            found[f"{name}/buffer"] = np.array([buffer.entries, buffer.rows])
    return found


def load_agents(agents: Mapping[str, NativeAgent], tensors: Mapping[str, np.ndarray]) -> None:
    for name, agent in agents.items():
        agent.steps = int(tensors.get(f"{name}/optimiser/0/step", 0))
        for moments in agent.moments.values():
            moments[:] = 0
        state = _state(name, agent, agent.steps)
        saved = {key: value for key, value in tensors.items() if key in state or key.startswith(f"{name}/agent/")}
        for key in sorted(state.keys() | saved.keys()):
            if key not in state or key not in saved or state[key].shape != saved[key].shape:
                raise UsageError(f"The checkpoint does not fit this policy's network: they differ in {key}.")
            state[key][...] = saved[key]
        if agent.replay_buffer:
            agent.replay_buffer.roll_back(*tensors[f"{name}/buffer"].tolist())


def network_facts(agent: NativeAgent) -> NetworkFacts:
    weights = [agent.tensors[name] for name in agent.places if name.startswith(POLICY)]
    return NetworkFacts(
        parameters=sum(weight.size for weight in weights),
        nbytes=sum(weight.nbytes for weight in weights),
        squashes=agent.squash,
        only_network=not agent.squash,
    )


def _state(name: str, agent: NativeAgent, steps: int) -> dict[str, np.ndarray]:
    """Views, under a checkpoint's names. An optimiser has no state before its first step."""
    state = {f"{name}/agent/{key}": value for key, value in agent.tensors.items()}
    for kind, flat in agent.moments.items() if steps else ():
        state |= {f"{name}/optimiser/{i}/{kind}": view for i, view in enumerate(views(agent.places, flat).values())}
    return state
