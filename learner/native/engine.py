"""Whether the native engine can serve a run, and the algorithm with which it does."""

import dataclasses
import importlib.util
from typing import Any

from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.algorithms.common.interface import Algorithm
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import TrainSettings


def native_algorithm(algorithm: Algorithm, settings: TrainSettings) -> Algorithm:
    if not importlib.util.find_spec("rollmq.native._kernels"):
        raise _unsupported("needs the compiled kernels, which were not built. Install rollmq again with a C compiler")
    from rollmq.learner.native.updates import UPDATES

    if not isinstance(settings.algo, str) or settings.algo not in UPDATES:
        raise _unsupported(f"has only the algorithms {', '.join(UPDATES)}")
    if settings.policy or settings.device != "cpu" or settings.ranks > 1:
        raise _unsupported(
            "trains the built-in policy in one learner on the CPU, so without --policy, --device and --ranks"
        )
    return dataclasses.replace(algorithm, update=UPDATES[settings.algo], prepare=_check_network)


def _check_network(agent: Agent, settings: Any) -> None:
    from rollmq.native._kernels import MAX_LAYERS, MAX_WIDTH

    policy: Any = agent.policy.module
    if settings.recurrent or any(True for _ in policy.encoder.parameters()):
        raise _unsupported("has only MLPs, and this policy is recurrent or has a CNN for its images")
    widths = policy.encoder.width, *settings.hidden, policy.actor.head.out_features
    if len(widths) > MAX_LAYERS or max(widths) > MAX_WIDTH:
        raise _unsupported(f"takes fewer than {MAX_LAYERS} layers, each of at most {MAX_WIDTH:,} units")


def _unsupported(reason: str) -> UsageError:
    return UsageError(f"--engine native {reason}. Otherwise use --engine torch.")
