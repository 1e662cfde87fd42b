"""The replay buffer and its files."""

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.storage import replay_buffer_files
from support.envs.single_agent import Counter, counter
from support.memory_fleet import MemorySampler


def everything(buffer):
    drawn = buffer.sample(3000, np.random.default_rng(0))
    columns = drawn.obs[0][:, 0], drawn.reward, drawn.discount, drawn.next_obs[0][:, 0]
    return sorted(set(zip(*(column.tolist() for column in columns), strict=True)))


@pytest.mark.parametrize(("settings", "last"), [({"env_args": {"length": 3}}, 0), ({"max_episode_steps": 3}, 1)])
def test_n_step_transitions_stop_at_an_episodes_end_and_at_the_batchs(settings, last):
    batch = MemorySampler(Counter, envs=2, **settings).collect(8)
    buffer = ReplayBuffer(batch._layouts, 100)
    buffer.add(batch, 0.5, 2)
    assert everything(buffer) == [(0, 1, 0.5, 1), (0, 1.5, 0.25, 2), (1, 1.5, 0.25 * last, 3), (2, 1, 0.5 * last, 3)]


@pytest.mark.parametrize("steps", [7, 50])
def test_the_ring_keeps_the_newest_and_an_add_can_be_taken_back(steps):
    sampler = MemorySampler(Counter, envs=1, env_args={"length": 10**6})
    buffer = ReplayBuffer(sampler.collect(1)._layouts, 20)
    for _ in range(5):
        before = everything(buffer) if buffer.rows else None, buffer.entries, buffer.rows
        buffer.add(sampler.collect(steps), 0.5, 1)
    seen, now = everything(buffer), 1 + 5 * steps
    assert seen == [(t, 1, 0.5, t + 1) for t in range(now - len(seen), now)] and 17 <= len(seen) < 20
    buffer.roll_back(*before[1:])
    assert everything(buffer) == before[0]


def test_images_stay_uint8_and_each_is_stored_once():
    image = spaces.Box(0, 255, (40, 40), np.uint8)
    batch = MemorySampler(counter(lambda self: np.full((40, 40), self.t, np.uint8), None, image), envs=1).collect(8)
    buffer = ReplayBuffer(batch._layouts, 10)
    buffer.add(batch, 0.9, 1)
    drawn = buffer.sample(50, np.random.default_rng(0))
    assert drawn.obs[0].dtype == np.uint8 and (drawn.next_obs[0] == drawn.obs[0] + 1).all()
    assert buffer.entry_bytes < 1700


def test_a_saved_buffer_loads_at_each_of_the_last_two_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_buffer_files, "SEGMENT_BYTES", 200)
    sampler, states = MemorySampler(Counter, envs=1, env_args={"length": 10**6}), []
    layouts = sampler.collect(1)._layouts
    buffer = ReplayBuffer(layouts, 20)
    for steps in (5, 30, 9, 8):
        buffer.add(sampler.collect(steps), 0.5, 3)
        replay_buffer_files.save(tmp_path, buffer)
        replay_buffer_files.prune(tmp_path, (states[-1][0] if states else 0) - 20)
        states.append((buffer.entries, everything(buffer)))
    for entries, expected in states[:1:-1]:
        loaded = ReplayBuffer(layouts, 20)
        loaded.roll_back(entries, 0)
        replay_buffer_files.load(tmp_path, loaded)
        assert everything(loaded) == expected
    files = sorted(tmp_path.iterdir())
    assert len(files) < 6
    files[-1].write_bytes(files[-1].read_bytes()[:-1] + b"?")
    with pytest.raises(rollmq.Error, match="is damaged"):
        replay_buffer_files.load(tmp_path, loaded)
    files[-1].unlink()
    with pytest.raises(rollmq.Error, match="lacks the replay buffer's steps"):
        replay_buffer_files.load(tmp_path, loaded)
