"""The torch engine as the trainer sees it: building agents, updating them, and their tensors in a checkpoint."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.algorithms.common.interface import default_network
from rollmq.learner.deterministic_kernels import deterministic_kernels
from rollmq.learner.export.module_validation import TORCH_GLOBALS
from rollmq.learner.policies.dtypes import as_array
from rollmq.learner.policies.encoders import Encoder
from rollmq.learner.policies.interface import build_policy
from rollmq.learner.policies.networks import BUILT_IN, ActorOnlyPolicy, Policy
from rollmq.learner.training.engine import MakeContext, NetworkFacts
from rollmq.learner.training.seed_sequences import SeedFor
from rollmq.learner.training.trainer_config import TrainerConfig, has_no_critic
from rollmq.learner.training.unused_hyperparameters import warn_of_unreported_schedules
from rollmq.schemas.batch import Batch, rows_of
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.critic_only import hidden_keys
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
    agents = {}
    with seeded_torch(config, SeedFor.INITIAL_WEIGHTS):
        for name, own in layouts.items():
            keys = hidden_keys(own.spaces.observation, config.settings.critic_only)
            factory = config.make_policy or _network_factory(config, keys)
            agents[name] = agent = Agent(
                build_policy(factory, to_gym(own.spaces.observation), to_gym(own.spaces.action)),
                own,
                config.algorithm,
                config.hyperparameters,
                device=config.device,
                policies_in_run=len(layouts),
                process_group=config.process_group,
                critic_only=keys,
            )
            if keys and type(agent.policy.module) is ActorOnlyPolicy and network_facts(agent).only_network:
                raise has_no_critic(config)
        if tensors:
            load_agents(agents, tensors)
    return agents


def _network_factory(config: TrainerConfig, critic_only: tuple[str, ...]) -> Callable[..., Any]:
    """A network that does not take `critic_only` must leave those keys to its critic by itself. Its export checks."""
    network = config.algorithm.network
    options = {name: getattr(config.hyperparameters, name) for name in ("hidden", "activation", "recurrent")}
    if critic_only and (network is default_network or "critic_only" in inspect.signature(network).parameters):
        options["critic_only"] = critic_only
    return functools.partial(network, **options)


def update(config: TrainerConfig, agent: Agent, batch: Batch, context: MakeContext, *counters: int) -> dict:
    on_cuda = agent.device.type == "cuda"
    kernels = deterministic_kernels(agent.inexact_operations) if on_cuda else contextlib.nullcontext()
    with seeded_torch(config, SeedFor.UPDATE, *counters) as rng, kernels:
        metrics = _as_metrics(config.algorithm.update(agent, batch, config.hyperparameters, context(rng)))
        # Afterwards, so that the update saw the observations as the workers did.
        agent.policy.update_statistics(rows_of(batch).obs, agent.process_group)
        agent.process_group.broadcast_buffers(agent.policy.module)
    if not any(counters):  # the run's first update
        warn_of_unreported_schedules(config, metrics)
    return metrics


def inexact_causes(agent: Agent) -> list[str]:
    return [
        f"the update uses {operation}, which torch cannot compute deterministically on a GPU"
        for operation in sorted(agent.inexact_operations)
    ]


def _as_metrics(figures: Any) -> dict[str, Any]:
    if figures and not isinstance(figures, Mapping):
        raise UsageError(f"An algorithm's `update` returns a dict of single numbers, not {figures!r:.200}.")
    metrics = {}
    for name, value in (figures or {}).items():
        try:
            metrics[str(name)] = value if type(value) is int else torch.as_tensor(value, dtype=torch.float64).item()
        except (TypeError, ValueError, RuntimeError):
            found = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is {value!r:.80}"
            raise UsageError(
                f"An algorithm's `update` returns a dict of single numbers, but {name!r} {found}."
            ) from None
    return metrics


def network_facts(agent: Agent) -> NetworkFacts:
    module: Any = agent.policy.module
    weights, built_in = list(module.parameters()), type(module) in BUILT_IN.values()
    return NetworkFacts(
        parameters=sum(weight.numel() for weight in weights),
        nbytes=sum(weight.nbytes for weight in weights),
        squashes=agent.policy.squash,
        only_network=all(type(helper) is type(module) for helper in agent.helpers.values()),
        recurrent=bool(agent.policy.state_size),
        built_in=built_in,
        has_built_in=any(isinstance(part, Policy | ActorOnlyPolicy) for part in agent.modules()),
        only_cnn=built_in and all(part.deep for part in module.children() if isinstance(part, Encoder)),
    )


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
