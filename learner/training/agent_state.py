"""Building a run's agents from its seed, and moving their state to and from a checkpoint's tensors."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.export.module_validation import TORCH_GLOBALS
from rollmq.learner.policies.dtypes import as_array
from rollmq.learner.policies.interface import build_policy
from rollmq.learner.training.seed_sequences import SeedFor
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.gymnasium_spaces import to_gym


@contextlib.contextmanager
def seeded_torch(config: TrainerConfig, use: SeedFor, *counters: int) -> Iterator[np.random.Generator]:
    """Fixes torch's generator and threads for a while, and then gives the host program its own back."""
    rng, device = np.random.default_rng([config.settings.seed, use, *counters]), torch.device(config.device)
    gpus = [device] if device.type == "cuda" else []
    # The GPU is made the current one, or each rank would also open a context on the first.
    with TORCH_GLOBALS, torch.random.fork_rng(gpus), torch.cuda.device(device if gpus else -1), torch.enable_grad():
        threads = torch.get_num_threads()
        torch.set_num_threads(config.settings.threads)
        torch.default_generator.manual_seed(seed := int(rng.integers(1 << 62)))
        if gpus:
            torch.cuda.manual_seed(seed)
        try:
            yield rng
        finally:
            torch.set_num_threads(threads)


def build_agents(
    config: TrainerConfig, layouts: Mapping[str, PolicyLayouts], tensors: Mapping[str, np.ndarray]
) -> dict[str, Agent]:
    """One for each policy, in the state of `tensors` if there are any."""
    options = {name: getattr(config.hyperparameters, name) for name in ("hidden", "activation", "recurrent")}
    factory = config.make_policy or functools.partial(config.algorithm.network, **options)
    agents = {}
    with seeded_torch(config, SeedFor.INITIAL_WEIGHTS):
        for name, own in layouts.items():
            agents[name] = Agent(
                build_policy(factory, to_gym(own.spaces.observation), to_gym(own.spaces.action)),
                own,
                config.algorithm,
                config.hyperparameters,
                device=config.device,
                policies_in_run=len(layouts),
                process_group=config.process_group,
            )
        if tensors:
            load_agents(agents, tensors)
    return agents


def agent_tensors(agents: Mapping[str, Agent]) -> dict[str, np.ndarray]:
    found: dict[str, Tensor] = {}
    for name, agent in agents.items():
        found |= {f"{name}/agent/{key}": value for key, value in agent.state_dict().items()}
        if buffer := agent.replay_buffer:  # its entries are too many to copy at each iteration, and are saved apart
            found[f"{name}/buffer"] = torch.tensor([buffer.entries, buffer.rows])
        for index, weight in enumerate(agent.weights if agent.optimiser else ()):
            state = agent.optimiser.state.get(weight, {})
            found |= {f"{name}/optimiser/{index}/{key}": value for key, value in state.items()}
    return {key: as_array(value).copy() for key, value in found.items()}


def load_agents(agents: Mapping[str, Agent], tensors: Mapping[str, np.ndarray]) -> None:
    def under(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): torch.tensor(tensors[key]) for key in tensors if key.startswith(prefix)}

    for name, agent in agents.items():
        try:
            agent.load_state_dict(under(f"{name}/agent/"))
        except RuntimeError as error:
            raise UsageError(f"The checkpoint does not fit this policy's network: {error}") from None
        if agent.replay_buffer:
            agent.replay_buffer.roll_back(*tensors[f"{name}/buffer"].tolist())
        if agent.optimiser:
            # A checkpoint numbers the weights as the agent does, and an optimiser in the order of its groups.
            states = {weight: under(f"{name}/optimiser/{index}/") for index, weight in enumerate(agent.weights)}
            grouped = [weight for group in agent.optimiser.param_groups for weight in group["params"]]
            saved = {index: states[weight] for index, weight in enumerate(grouped) if states.get(weight)}
            agent.optimiser.load_state_dict(agent.optimiser.state_dict() | {"state": saved})
