"""Which gradient steps an update makes, on which rows and at what rate. An agent here may be of either engine."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer, Transitions
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError


def learning_rate(settings: Any, progress: float) -> float:
    return settings.lr * (1 - progress if settings.anneal_lr else 1)


def shuffled_minibatches(agent: Any, data: Any, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """One epoch, in even parts of about `size` rows over all ranks. Give each to `evaluate_actions`."""
    rows, sequences = zip(*agent.process_group.gather((len(data.logp), len(data.starts))), strict=True)
    count = min(max(round(sum(rows) / size), 1), *sequences)
    return np.array_split(rng.permutation(len(data.starts)), count)


def due_transitions(
    agent: Any, batch: Batch, rng: np.random.Generator, together: int = 1
) -> Iterator[tuple[range, Transitions]]:
    """Stores the batch. Yields the numbers of the updates that are due, so many at a time, with their minibatches."""
    buffer, settings = _buffer_of(agent), agent.settings
    done = _updates_due(agent)
    buffer.add(batch, settings.gamma, settings.n_step)
    size, due = math.ceil(settings.minibatch / agent.process_group.size), range(done + 1, _updates_due(agent) + 1)
    for first in range(0, len(due), together):
        yield (numbers := due[first : first + together]), buffer.sample(size * len(numbers), rng)


def replay_metrics(agent: Any) -> dict[str, float]:
    buffer = _buffer_of(agent)
    return {"updates": _updates_due(agent), "buffer_size": min(buffer.entries, buffer.capacity)}


def _updates_due(agent: Any) -> int:
    """Since the run's start. Sampling waits for them, so `updates_per_step` holds whichever side is faster."""
    rows = sum(agent.process_group.gather(_buffer_of(agent).rows))
    return int(agent.settings.updates_per_step * max(rows - agent.settings.warmup, 0))


def _buffer_of(agent: Any) -> ReplayBuffer:
    if not agent.replay_buffer:
        raise UsageError("The algorithm has no replay buffer. Declare sampling=SamplingNeeds(replay_buffer=True).")
    return agent.replay_buffer
