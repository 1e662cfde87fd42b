"""Chosen keys of `info` as columns and metrics."""

from functools import partial

import numpy as np
import pytest
from pyarrow import parquet

import rollmq
from rollmq.learner.storage.recording import Recorder
from rollmq.learner.training.episode_statistics import EpisodeStatistics, update_statistics
from support.envs.batched import MODES, Counter, vector
from support.memory_fleet import MemorySampler, fingerprint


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


@pytest.mark.parametrize("value", ["won", [1, [2]], {"a": 1}, np.array(["a"])])
@pytest.mark.parametrize("size", [1, 2])
def test_a_value_that_is_no_number_is_named_but_only_if_it_is_asked_for(value, size):
    class Wordy(Counter):
        def info(self):
            return {"odd": value, "won": self.t == 2}

    make = partial(MemorySampler, vector(env=Wordy) if size > 1 else Wordy, envs=2, envs_per_instance=size)
    assert make(info_keys=("won",)).collect(6)["won"].tolist() == [0, 1, 0] * 2
    with pytest.raises(rollmq.EnvError, match=r"(?s)info\['odd'\] is .*neither a number"):
        make(info_keys=("odd",)).collect(6)


class Placed(Counter):
    """From its second episode on, it gives an array at even steps."""

    episodes = 0

    def info(self):
        self.episodes += self.t == 0
        return {"at": {"xy": [[self.t, 1, 2]] * 2}} if self.episodes > 1 and self.t % 2 == 0 else {}


@pytest.mark.parametrize("mode", [None, *MODES])
def test_arrays_are_columns_in_batches_and_in_recordings(mode, tmp_path):
    env = vector(mode, env=Placed) if mode else Placed
    sampler, recorder = (
        MemorySampler(env, envs=2, envs_per_instance=2 if mode else 1, info_keys=["at.xy"]),
        Recorder(tmp_path),
    )
    batches = [sampler.collect(steps) for steps in (8, 8, 2)]
    assert [batch["at.xy"].shape for batch in batches] == [(8,), (8, 2, 3), (2,)]
    np.testing.assert_array_equal(batches[1]["at.xy"][:, 1, 0], [np.nan, 2, np.nan, 4] * 2)
    assert update_statistics(EpisodeStatistics(), batches[1])[1]["info/at.xy"] == 2
    for number, batch in enumerate(batches, 1):
        recorder.add(number, {"default": batch}, ())
        if number > 1:
            recorder.flush(number)
    assert list(map(fingerprint, rollmq.read(tmp_path))) == list(map(fingerprint, batches))
    assert parquet.read_table(tmp_path)["at.xy"].type.shape == [2, 3]


@pytest.mark.parametrize("workers", [1, 2])
def test_an_array_that_changes_its_shape_is_refused(workers):
    def make(slot):
        return type("Changing", (Counter,), {"info": lambda self: {"x": np.ones(2 + slot)}})()

    with pytest.raises(rollmq.Error, match=r"(?s)info\['x'\] has the shape.*a fixed one"):
        MemorySampler(make, workers, envs=2, info_keys=["x"]).collect(8)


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
