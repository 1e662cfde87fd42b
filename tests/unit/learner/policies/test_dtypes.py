"""Unusual dtypes and layers, from training to the exported file."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollmq
from rollmq._cli.commands.export import export
from support.envs.single_agent import counter
from support.memory_fleet import MemorySampler
from support.training import metrics

REPLAY = {"warmup": 8, "minibatch": 8}


def observing(dtype, top=1):
    return counter(lambda self: np.array([self.t % 2, top], dtype), None, spaces.Box(0, top, (2,), dtype))


def check_whole_run(env, algo="ppo", chosen=(), **settings):
    """It trains, resumes to the same weights, and exports what it acts."""
    chosen = dict(chosen) | {"ppo": {"epochs": 1}, "dqn": REPLAY}.get(algo, {})
    settings |= {"algo": algo, "set": chosen, "envs": 2, "horizon": 8, "iterations": 2}
    whole = rollmq.train(env, out="whole", record=True, **settings)
    for _ in rollmq.iterate(env, out="run", **settings):
        break
    assert rollmq.train(env, out="run", resume=True, **settings).weights_sha256 == whole.weights_sha256
    assert metrics("run")[-1].get("approx_kl", 0) < 1e-6  # the learner computes what the workers did
    obs = next(rollmq.read("whole"))["obs"]
    exported = onnxruntime.InferenceSession(export(Path("run"), None, None)).run(None, {"obs": obs})[0]
    np.testing.assert_array_equal(exported, rollmq.load("run").act(obs))


@pytest.mark.parametrize(
    ("dtype", "top", "settings"),
    [
        (np.uint16, 65535, {}),
        (np.uint16, 65535, {"chosen": {"normalise_obs": False}, "worker_device": "cpu"}),
        (np.uint32, 2**32 - 1, {"algo": "dqn"}),
        (np.uint64, 2**64 - 1, {}),
        (np.float16, 1, {"chosen": {"normalise_obs": False}}),
        (np.bool_, 1, {"chosen": {"normalise_obs": False}}),
    ],
)
def test_observations_of_any_dtype(dtype, top, settings):
    check_whole_run(observing(dtype, top), **settings)


class Attending(nn.Module):
    def __init__(self, *_):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 16), nn.Linear(16, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), 1)

    def forward(self, obs):
        out = self.head(self.encoder(self.embed(obs[:, :, None])).mean(1))
        return out[:, 1:], out[:, 0]


class Casting(nn.Linear):
    def __init__(self, *_, dtype=torch.bfloat16):
        super().__init__(2, 3, dtype=dtype)
        self.kind, self.offset = dtype, torch.ones(3, dtype=dtype)

    def forward(self, obs):
        out = super().forward(obs.half() if self.kind == torch.float16 else obs.to(self.kind)) + self.offset
        return out[:, 1:], out[:, 0]


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        (Attending, {}),
        (Casting, {"worker_device": "cpu"}),
        (lambda *_: Casting(dtype=torch.float16), {"algo": "dqn"}),
        (lambda *both: rollmq.Policy(*both, hidden=(16,)).bfloat16(), {}),
    ],
)
def test_transformers_and_16_bit_modules(policy, settings, caplog):
    check_whole_run(observing(np.float32), policy=policy, **settings)
    assert ("in float32" in caplog.text) == (policy is not Attending) and torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("worker_device", [None, "cpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_learner_of_ones_own_keeps_its_16_bits(dtype, worker_device):
    sampler = MemorySampler(counter(action_space=spaces.Box(15, 30, (1,))), envs=2, worker_device=worker_device)
    policy = rollmq.Policy(sampler.observation_space, sampler.action_space, hidden=(16,), recurrent="gru").to(dtype)
    sampler.publish(policy)
    data = sampler.collect(steps=16).to_torch()
    logp = policy.distribution(policy(data["obs"], data["state"])[0]).log_prob(data["action"])
    torch.testing.assert_close(logp, data["logp"], atol=0.1, rtol=0)
    assert all(weight.dtype == dtype for weight in policy.parameters())
