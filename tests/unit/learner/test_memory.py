"""What cannot fit in memory, or in a message, is split or refused by name."""

import numpy as np
import pytest
from gymnasium import spaces

import rollmq
from rollmq.learner import memory
from rollmq.learner.collection import order_tracker
from rollmq.schemas.wire import data_messages
from rollmq.workers import outbox
from rollmq.workers.rollout import fragments, loop
from support.envs.single_agent import Counter, counter
from support.envs.tasks import Echo
from support.memory_fleet import MemorySampler, fingerprint

HUGE = counter(lambda self: np.zeros(3 << 20, np.float32), observation_space=spaces.Box(0, 1, (3 << 20,), np.float32))


def mapped(size):
    def step(self, action):
        return *Counter.step(self, action)[:4], {"map": np.full(size, self.t)}

    return counter(step=step)


def test_a_batch_that_cannot_fit_is_refused_with_its_size_and_the_sampler_goes_on():
    sampler = MemorySampler(HUGE, envs=1, compress="none")
    sampler.collect(1)
    with pytest.raises(
        rollmq.UsageError, match=r"3\.3 TB for 2 copies of a batch of 131,072 steps, at 12\.6 MB a step"
    ):
        sampler.collect(131_072)
    assert sampler.collect(1)["t"].tolist() == [1]


def test_a_first_batch_is_refused_as_soon_as_the_spaces_are_known(monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 10**6)
    sampler = MemorySampler(Counter, envs=2, lag=3)
    with pytest.raises(rollmq.UsageError, match=r"5 copies of a batch of 4,000 steps.* has 1\.0 MB of memory"):
        sampler.collect(4000)


def test_episodes_that_outgrow_the_memory_are_refused_when_they_do(monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 20_000)
    sampler = MemorySampler(counter(length=100), envs=1)
    assert [len(sampler.collect(episodes=1)) for _ in range(3)] == [100] * 3
    with pytest.raises(rollmq.UsageError, match=r"a batch of 5 episodes.*--max-episode-steps"):
        sampler.collect(episodes=5)


def limit_messages(monkeypatch, size):
    for module in (data_messages, outbox):
        monkeypatch.setattr(module, "MAX_DATA_MESSAGE_BYTES", size)
    for module in (fragments, outbox):
        monkeypatch.setattr(module, "MAX_ROWS_BYTES", size * 7 // 8)


@pytest.mark.parametrize("compress", ["none", "zstd"])
def test_rows_that_are_too_many_for_one_message_go_in_several(monkeypatch, compress):
    settings = {"envs": 7, "info_keys": ["map"], "compress": compress}
    expected = fingerprint(MemorySampler(mapped(1000), **settings).collect(70))
    limit_messages(monkeypatch, 200_000)
    sampler = MemorySampler(mapped(1000), **settings)
    assert fingerprint(sampler.collect(70)) == expected
    assert sampler.fleet.workers["w0"].session.outbox.last_number == 4 and not sampler.fleet.notices


def test_a_step_that_fits_in_no_message_names_its_largest_column(monkeypatch):
    limit_messages(monkeypatch, 200_000)
    with pytest.raises(rollmq.EnvError, match=r"240,000 of them in `map`.*Leave out --info-key map"):
        MemorySampler(mapped(30_000), envs=1, info_keys=["map"]).collect(1)


def test_a_worker_that_sends_an_oversized_message_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(data_messages, "MAX_DATA_MESSAGE_BYTES", 5000)
    sampler = MemorySampler(Counter, envs=1)
    with pytest.raises(TimeoutError):
        sampler.collect(1000, timeout=5)
    assert "Refused worker w0" in sampler.fleet.notices[0] and "oversized data message" in sampler.fleet.notices[0]


@pytest.mark.parametrize("padding", [0, 1000])
def test_a_log_counts_its_resets_by_their_size_and_says_once_when_it_is_full(monkeypatch, padding):
    monkeypatch.setattr(order_tracker, "MAX_ALL_LOGS_BYTES", 40_000)
    sampler = MemorySampler(Echo, envs=4)
    sampler.publish(tasks=[{"goal": 1, "padding": "x" * padding}])
    for _ in range(4):
        sampler.collect(4 * 50)
    notices = sampler.fleet.notices
    assert len(notices) == bool(padding)
    assert all(
        "passed 10,000 bytes" in text and "a resume cuts" in text and "--reseed-steps" in text for text in notices
    )


def test_a_worker_cuts_its_fragments_in_time_when_an_info_key_turns_out_to_be_large(monkeypatch):
    limit_messages(monkeypatch, 200_000)
    monkeypatch.setattr(loop, "CUT_BYTES", 50_000)
    assert MemorySampler(mapped(1000), envs=1, info_keys=["map"]).collect(100)["map"].shape == (100, 1000)
