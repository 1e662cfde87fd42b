"""The methods of `rollmq.Sampler`."""

import pytest
import torch

import rollmq
from support.envs.single_agent import Counter
from support.memory_fleet import MemorySampler


def test_versions_flush_and_the_table():
    sampling = MemorySampler(Counter, envs=2)
    assert set(sampling.collect(2)["version"]) == {0}
    assert [sampling.publish(rollmq.Policy(Counter.observation_space, Counter.action_space)), sampling.publish()] == [
        1,
        2,
    ]
    batch = sampling.collect(2)
    assert (batch["version"].tolist(), batch["t"].tolist()) == ([2, 2], [1, 1])
    sampling.flush()
    batch = sampling.collect(2)
    assert (batch["t"].tolist(), batch["episode"].tolist()) == ([0, 0], [1, 1])
    assert " ".join(batch.table.column_names) == (
        "slot episode t obs action reward next_obs terminated truncated logp version task"
    )
    with pytest.raises(KeyError, match="Did you mean 'reward'"):
        batch["rewards"]


def test_it_is_a_dataset_even_if_torch_is_imported_after_it_was_made(monkeypatch):
    class ImportedLate(torch.utils.data.IterableDataset):
        pass

    sampler = MemorySampler(Counter, envs=1)
    monkeypatch.setattr(torch.utils.data, "IterableDataset", ImportedLate)
    assert isinstance(sampler, ImportedLate)


@pytest.mark.parametrize("arguments", [{}, {"steps": 3}, {"steps": 0}, {"steps": 2.0}, {"steps": 2, "episodes": 2}])
def test_collect_refuses_a_count_that_it_cannot_keep(arguments):
    with pytest.raises(rollmq.UsageError):
        MemorySampler(Counter, envs=2).collect(**arguments)
