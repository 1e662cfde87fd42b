"""Publishes what real exporters write, and compares the workers' log-probabilities with the framework's own.

It needs `pip install jax2onnx onnxscript`.
"""

import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx
from jax2onnx import to_onnx

import rollmq


class ActorCritic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(
            torch.nn.Linear(4, 96), torch.nn.LayerNorm(96), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(96, 3)
        )

    def forward(self, x):
        out = self.body(x)
        return out[:, 0], out[:, 1:]


def exports(folder):
    """Each one's name, what to publish, and the framework's function from observations to logits."""
    module, wide, example = ActorCritic().eval(), torch.nn.Linear(4, 2).double(), torch.zeros(1, 4)
    for name, dynamo, rows in (("TorchScript", False, 1), ("dynamo", True, 1), ("dynamo", True, 5)):
        path = folder / f"{name}-{rows}.onnx"
        torch.onnx.export(module, (example.repeat(rows, 1),), path, dynamo=dynamo, verbose=False)
        yield f"torch, {name}, for {rows} rows", path, lambda x: module(torch.tensor(x))[1].detach().numpy()
    torch.onnx.export(wide, (example.double(),), path := folder / "wide.onnx", dynamo=False)
    yield "torch, float64", path, lambda x: wide(torch.tensor(x).double()).detach().numpy()

    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Linear(4, 32, rngs=rngs), nnx.LayerNorm(32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs))
    yield "jax2onnx, Flax", to_onnx(net, [("B", 4)]).SerializeToString(), net
    matrix = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)
    yield "jax2onnx, without rows", to_onnx(lambda x: x @ matrix, [(4,)]), lambda x: x @ matrix
    yield "jax2onnx, softmax", to_onnx(lambda x: jax.nn.softmax(net(x)), [("B", 4)]).SerializeToString(), net


def main():
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory() as folder,
        rollmq.Sampler("CartPole-v1", envs=7, workers=1) as one,
        rollmq.Sampler("CartPole-v1", envs=7, workers=3) as three,
    ):
        for name, policy, logits_of in exports(Path(folder)):
            one.publish(policy)
            three.publish(policy)
            batch, other = one.collect(700), three.collect(700)
            logits = np.asarray(logits_of(batch["obs"]))
            error = np.abs(logits[np.arange(700), batch["action"]] - np.logaddexp(*logits.T) - batch["logp"]).max()
            same = batch.table.equals(other.table)
            print(f"{name}: logp within {error:.0e}, the same with 1 and 3 workers: {same}", flush=True)
            assert error < 1e-4 and same


if __name__ == "__main__":
    main()
