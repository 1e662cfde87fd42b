"""Which gradient steps an update makes, on which rows and at what rate. An agent here may be of either engine."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer, Transitions
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError

SCHEDULED = ("lr", "clip", "ent_coef")  # each has the settings NAME_schedule and final_NAME
KL_MARGIN = 1.5  # over `target_kl`, as in Stable-Baselines3


def scheduled_values(settings: Any, progress: float) -> dict[str, float]:
    """The value of each of `lr`, `clip` and `ent_coef` that has a schedule, when this share of the run is done."""
    values, progress = {}, min(progress, 1)
    for name in SCHEDULED:
        final = getattr(settings, f"final_{name}", None)
        implied = final is not None or (name == "lr" and getattr(settings, "anneal_lr", False))
        shape = getattr(settings, f"{name}_schedule", None) or ("linear" if implied else "constant")
        if shape in ("linear", "cosine") and hasattr(settings, name):
            left = _half_cosine(progress) if shape == "cosine" and 0 < progress < 1 else 1 - progress
            values[name] = getattr(settings, name) * left + (final or 0.0) * (1 - left)
    return values


def _half_cosine(progress: float) -> float:
    """(1 + cos(pi * progress)) / 2, by the sine's series, because libm's last bit differs between systems."""
    angle, series = math.pi * (0.5 - progress), 1.0
    for order in range(24, 0, -2):
        series = 1 - series * angle * angle / (order * (order + 1))
    return min(max((1 + angle * series) / 2, 0.0), 1.0)


def learning_rate(settings: Any, progress: float) -> float:
    return scheduled_values(settings, progress).get("lr", settings.lr)


def excess_kl(agent: Any, approx_kl: float) -> float | None:
    """The mean of the ranks' estimates, if it is so far above `target_kl` that the update should stop."""
    estimates = agent.process_group.gather(approx_kl)
    mean = sum(estimates) / len(estimates)
    return mean if mean > KL_MARGIN * agent.settings.target_kl else None


def shuffled_minibatches(agent: Any, data: Any, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """One epoch, in even parts of about `size` rows over all ranks. Give each to `evaluate_actions`."""
    rows, sequences = zip(*agent.process_group.gather((len(data.logp), len(data.starts))), strict=True)
    count = min(max(round(sum(rows) / size), 1), *sequences)
    order, (least, longer) = rng.permutation(len(data.starts)), divmod(len(data.starts), count)
    ends = [part * least + min(part, longer) for part in range(count + 1)]  # where np.array_split would cut
    return [order[start:stop] for start, stop in itertools.pairwise(ends)]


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
