"""Returns of episodes that span batches."""

from rollmq.learner import returns
from rollmq.learner.training.episode_statistics import EpisodeStatistics, update_statistics
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler


def test_returns_run_across_batches_and_restart_after_a_flush():
    sampler, statistics, carried = MemorySampler(Counter, envs=2, env_args={"length": 5}), EpisodeStatistics(), {}
    for expected in ([1, 1.5, 1.75], [1.875, 1.9375, 1]):
        batch = sampler.collect(6)
        assert returns.running_returns(batch._rows, 0.5, carried).tolist() == expected * 2
        statistics, metrics = update_statistics(statistics, batch, 0)
    assert (metrics["mean_return"], metrics["episodes"]) == (5, 2)
    sampler.flush()
    assert update_statistics(statistics, sampler.collect(10), 0)[0].returns == (5, 5, 5, 5)
