"""A Sampler as a torch dataset."""

import itertools

import pytest
import torch

import rollmq


def test_a_sampler_is_an_iterable_dataset():
    with rollmq.Sampler("CartPole-v1", envs=2, workers=1, horizon=5, lag=1) as sampler:
        assert isinstance(sampler, torch.utils.data.IterableDataset)
        versions = []
        for data in itertools.islice(torch.utils.data.DataLoader(sampler, batch_size=None), 4):
            assert data["obs"].shape == (10, 4) and isinstance(data["obs"], torch.Tensor)
            versions += data["version"].unique().tolist()
            sampler.publish()
        assert versions == [0, 0, 1, 2]
        with pytest.raises(rollmq.UsageError, match="num_workers=0"):
            next(iter(torch.utils.data.DataLoader(sampler, batch_size=None, num_workers=1)))
        assert len(sampler.collect(10, timeout=20)) == 10
