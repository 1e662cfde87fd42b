"""From pairs of timesteps to rows. The rollout loop, its fast path and the gateway all make their rows here."""

import numpy as np

from rollmq.schemas.rows import MASK, NEXT_MASK, Rows, breaks
from rollmq.schemas.wire.episode_values import EPISODE_VALUES
from rollmq.workers.envs.adapter import TERMINATED, TRUNCATED
from rollmq.workers.rollout.buffer import RolloutBuffer


def build_rows(buffer: RolloutBuffer, before: np.ndarray, after: np.ndarray) -> Rows:
    """A row for each timestep `before` an action, and the timestep `after` it, which has the action's outcome."""
    layouts = buffer.layouts
    slot, episode, t, logp, version, task = buffer.fields(before, "slot", "episode", "t", "logp", "version", "task")
    reward, end = buffer.fields(after, "reward", "end")
    columns = {
        "slot": slot,
        "episode": episode,
        "t": t,
        "reward": reward,
        "terminated": end & TERMINATED > 0,
        "truncated": end & TRUNCATED > 0,
        "logp": logp,
        "version": version,
        "task": task,
    }
    if layouts.multi_agent:
        columns["agent"] = buffer.agent_names(before)
    for key, column in zip(layouts.info_keys, buffer.info, strict=True):
        columns[key] = column[after]
    if buffer.episode_values.shape[1]:
        columns[EPISODE_VALUES] = buffer.episode_values.take(after, 0)
    if buffer.mask.shape[1]:
        columns[MASK], columns[NEXT_MASK] = buffer.mask[before], buffer.mask[after]
    if buffer.state.shape[1]:
        columns["state"] = buffer.state[before]
    next_at = np.flatnonzero(breaks(columns))
    return Rows(
        columns,
        obs=[leaf.take(before, 0) for leaf in buffer.obs],
        action=[leaf.take(before, 0) for leaf in buffer.action],
        next_at=next_at,
        next_obs=[leaf.take(after[next_at], 0) for leaf in buffer.obs],
    )
