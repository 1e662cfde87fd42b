"""A Sampler as a torch dataset."""

import itertools
import subprocess
import sys

import pytest
import torch

import rollmq
from support.paths import ROOT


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


WITHOUT_TORCH = """
import sys
import rollmq
from support.onnx_models import model, normal

with rollmq.Sampler("CartPole-v1", envs=2, workers=1) as sampler:
    sampler.publish(model("(float[1,4] x) => (float[1,2] y)", "y = MatMul(x, w)", w=normal(4, 2)).SerializeToString())
    assert len(set(sampler.collect(10)["logp"])) == 10
assert "torch" not in sys.modules
"""


@pytest.mark.fresh_interpreter
def test_a_sampler_that_publishes_onnx_never_imports_torch():
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=ROOT / "tests", check=True)
