"""Chosen keys of `info` as columns and metrics."""

from functools import partial

import numpy as np
import pytest

import rollmq
from rollmq.learner.training.episode_statistics import EpisodeStatistics, update_statistics
from support.envs.batched import Counter, vector
from support.memory_fleet import MemorySampler


@pytest.mark.parametrize("steps", [3, 4, 8])
def test_each_value_sits_on_its_own_row_and_the_last_is_not_lost(steps):
    sampler = MemorySampler(Counter, envs=1, info_keys=("step", "score", "never"))
    batches = [sampler.collect(steps) for _ in range(24 // steps)]
    step, points, never = (np.concatenate([batch[key] for batch in batches]) for key in ("step", "score", "never"))
    assert step.tolist() == [1, 2, 3, 4] * 6 and np.isnan(never).all()
    np.testing.assert_array_equal(points, [np.nan, np.nan, np.nan, 42] * 6)
    assert batches[0].table["step"].to_pylist() == batches[0]["step"].tolist()


def test_a_metric_is_the_mean_of_the_rows_that_have_the_key():
    _, metrics = update_statistics(
        EpisodeStatistics(), MemorySampler(Counter, envs=2, info_keys=("step", "score")).collect(16), 0
    )
    assert (metrics["info/step"], metrics["info/score"]) == (2.5, 42)


@pytest.mark.parametrize("value", ["won", [1, 2], {"a": 1}, np.ones(2)])
@pytest.mark.parametrize("size", [1, 2])
def test_a_value_that_is_no_number_is_named_but_only_if_it_is_asked_for(value, size):
    class Wordy(Counter):
        def info(self):
            return {"odd": value, "won": self.t == 2}

    make = partial(MemorySampler, vector(env=Wordy) if size > 1 else Wordy, envs=2, envs_per_instance=size)
    assert make(info_keys=("won",)).collect(6)["won"].tolist() == [0, 1, 0] * 2
    with pytest.raises(rollmq.EnvError, match=r"(?s)info\['odd'\] is .*only a single number"):
        make(info_keys=("odd",)).collect(6)


def test_envs_that_all_fail_at_their_first_entry_do_not_end_the_worker():
    class Misshapen(Counter):
        def show(self, action):
            return np.zeros(5)

    with pytest.raises(rollmq.EnvError, match=r"failed in reset: obs has shape \(5,\)"):
        MemorySampler(Misshapen, envs=3).collect(3)


def test_a_key_may_not_be_a_column_of_ours():
    with pytest.raises(rollmq.UsageError, match="--info-key reward"):
        MemorySampler(Counter, info_keys=("reward",))


def test_a_key_that_never_comes_is_pointed_out_once(caplog):
    sampler = MemorySampler(Counter, envs=1, info_keys=["score", "scroe"])
    for steps in (3, 3, 8):
        sampler.collect(steps)
    assert caplog.messages == ["No step's info has held scroe so far. Check --info-key"]
