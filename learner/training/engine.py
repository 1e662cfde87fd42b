"""What the trainer needs of an engine. torch_engine.py and learner/native/engine.py each have these functions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollmq.learner.algorithms.common.interface import Context
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.schemas.batch import Batch
from rollmq.schemas.rows import PolicyLayouts

MakeContext = Callable[[np.random.Generator], Context]


class NetworkFacts(NamedTuple):
    """About an agent, for the first lines of a run."""

    parameters: int  # of its policy
    nbytes: int
    squashes: bool
    only_network: bool  # any other that it has is a copy of its policy, as a target network is
    recurrent: bool = False
    built_in: bool = True  # its policy is
    has_built_in: bool = True  # any of its networks is
    only_cnn: bool = False


class Engine(Protocol):
    """An agent has `layouts`, `settings`, `replay_buffer`, `discounted_returns`, and a `policy` to publish."""

    def build_agents(
        self, config: TrainerConfig, layouts: Mapping[str, PolicyLayouts], tensors: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        """One for each policy, from the run's seed, or in the state of `tensors` if there are any."""

    def update(self, config: TrainerConfig, agent: Any, batch: Batch, context: MakeContext, *counters: int) -> dict:
        """Returns the metrics. Its randomness is a function of the run's seed and the counters."""

    def inexact_causes(self, agent: Any) -> list[str]:
        """Why the agent's updates so far would not give the same bits again."""

    def agent_tensors(self, agents: Mapping[str, Any]) -> dict[str, np.ndarray]: ...

    def load_agents(self, agents: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None: ...

    def network_facts(self, agent: Any) -> NetworkFacts: ...


def engine_of(config: TrainerConfig) -> Engine:
    if config.settings.engine == "native":
        from rollmq.learner.native import engine

        return engine
    from rollmq.learner.training import torch_engine

    return torch_engine
