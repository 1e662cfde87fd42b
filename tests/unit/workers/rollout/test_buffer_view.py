"""Which timesteps of a rollout buffer make rows."""

import numpy as np
from gymnasium import spaces

from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.envs.adapter import TERMINATED
from rollmq.workers.rollout.buffer import RolloutBuffer, pack_trajectory
from rollmq.workers.rollout.buffer_view import BufferView


def test_a_timestep_is_not_paired_with_one_of_the_slot_that_had_its_trajectory_id_before():
    buffer = RolloutBuffer(PolicyLayouts(describe_both(spaces.Box(0, 1, (1,)), spaces.Discrete(2)), multi_agent=True))
    (reused,) = buffer.open_trajectories(1)
    for slot, step, t, end in ((1, 1, 1, 0), (1, 2, 2, TERMINATED), (0, 5, 0, 0)):
        buffer.add(pack_trajectory(slot, reused, 0, 0, 0), step, t, np.zeros(1, np.float32), 0.0, end, None)
    view = BufferView(buffer, slots=[0, 1], steps=[5, 2])
    assert view.by_trajectory[view.has_outcome].tolist() == [0]
    assert view.unfinished.tolist() == [2]
