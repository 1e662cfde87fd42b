"""Returns of episodes that span batches."""

import itertools

import numpy as np

from rollmq.learner import returns
from rollmq.learner.training.episode_statistics import EpisodeStatistics, update_statistics
from support.envs.single_agent import Counter
from support.memory_fleet import Faults, MemorySampler


def test_returns_run_across_batches_and_restart_after_a_flush():
    sampler, statistics, carried = MemorySampler(Counter, envs=2, env_args={"length": 5}), EpisodeStatistics(), {}
    for expected in ([1, 1.5, 1.75], [1.875, 1.9375, 1]):
        batch = sampler.collect(6)
        assert returns.running_returns(batch._rows, 0.5, carried).tolist() == expected * 2
        statistics, metrics = update_statistics(statistics, batch, 0)
    assert (metrics["mean_return"], metrics["episodes"]) == (5, 2)
    sampler.flush()
    assert update_statistics(statistics, sampler.collect(10), 0)[0].returns == (5, 5, 5, 5)


def test_an_episode_that_a_crash_broke_off_is_counted_but_has_no_return():
    sampler = MemorySampler(Counter, faults=Faults(shuffle=1e-9), envs=1, env_args={"length": 50}, no_replay=True)
    fleet, accept = sampler.fleet, sampler.fleet.coordinator.accept

    def accept_and_crash(frames, now):
        accept(frames, now)
        if not fleet.crashes:
            fleet.kill("w0")
            fleet.join()

    fleet.coordinator.accept = accept_and_crash
    batch = sampler.collect(120)
    assert batch["truncated"].sum() == sampler.drops.inexact_restarts == 1
    assert set(update_statistics(EpisodeStatistics(), batch)[0].returns) == {50}


def test_names_that_are_never_used_twice_fill_no_table():
    class Strangers:
        def __init__(self):
            self.numbers = itertools.count()

        def observation_space(self, agent):
            return Counter.observation_space

        def action_space(self, agent):
            return Counter.action_space

        def reset(self, seed=None, options=None):
            self.agents = [f"agent {next(self.numbers)}" for _ in range(20)]
            return self.step({})[0], {}

        def step(self, actions):
            return dict.fromkeys(self.agents, np.float32([0])), dict.fromkeys(self.agents, 1.0), {}, {}, {}

    sampler, statistics = MemorySampler(Strangers, envs=1), EpisodeStatistics()
    for flush in range(1, 30):
        sampler.flush()
        statistics, _ = update_statistics(statistics, batch := sampler.collect(2))
        assert set(batch["agent"]) == {f"agent {20 * flush + index}" for index in range(20)}
    (buffer,) = sampler.fleet.workers["w0"].session.source.leases.buffers
    assert len(statistics.running) == 20 and len(buffer.agents) < 200
