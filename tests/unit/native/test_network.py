"""A built-in policy as the kernels run it and as its ONNX file does, against its torch module."""

import msgspec
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollmq
from rollmq.learner.algorithms import ActorOnlyPolicy
from rollmq.learner.export.probe_rows import probe_observations
from rollmq.learner.policies.normalisation import Normalised
from rollmq.schemas.policy_file import MLP_PREFIX, decode_mlp, encode_mlp
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.inference.loading import load_network
from support.envs.single_agent import NESTED
from support.memory_fleet import MemorySampler
from support.native import kernels_or_skip

kernels_or_skip()

from rollmq.learner.export.mlp_conversion import MlpConverter  # noqa: E402
from rollmq.learner.export.mlp_onnx import MlpExporter  # noqa: E402

OBSERVATIONS = [
    spaces.Box(-9, 9, (2, 3), np.float32),
    spaces.Box(1e9, 1e9 + 9, (), np.float64),
    spaces.Box(0, 255, (4, 5), np.uint8),
    spaces.Box(0, 60000, (3,), np.uint16),
    spaces.Box(-2, 2, (3,), np.float16),
    spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[-1, 0], [5, 2]]),
    NESTED,
]


@pytest.mark.parametrize("kind", [rollmq.Policy, ActorOnlyPolicy])
@pytest.mark.parametrize("seed", range(len(OBSERVATIONS)))
def test_the_kernels_and_the_onnx_file_give_torchs_parameters(seed, kind):
    rng, layouts = np.random.default_rng(seed), PolicyLayouts(describe_both(OBSERVATIONS[seed], NESTED))
    shape = {"hidden": rng.integers(1, 30, seed % 3).tolist(), "activation": ("tanh", "relu")[seed % 2]}
    policy = Normalised(kind(OBSERVATIONS[seed], NESTED, recurrent=None, **shape), layouts.obs, enabled=True)
    with torch.no_grad():
        for weight in policy.parameters():
            weight.copy_(torch.from_numpy(rng.standard_normal(weight.shape)))
    policy.update_statistics([leaf[:3] for leaf in probe_observations(layouts.obs, rng)])
    rows = probe_observations(layouts.obs, rng)
    wanted = policy(layouts.obs.nest([*map(torch.from_numpy, rows)]))
    wanted = (wanted[0] if kind is rollmq.Policy else wanted).detach().numpy()
    mlp = MlpConverter(layouts.spaces)(policy)
    for graph in (encode_mlp(mlp), MlpExporter(layouts.spaces, load_network)(mlp)):
        np.testing.assert_allclose(load_network(graph)(rows)[0], wanted, 1e-4, 1e-5 * np.abs(wanted).max())


def published(sampler, policy):
    sampler.publish(policy)
    (graph,) = sampler._sampler._state.graphs.values()
    return graph


def test_a_policy_whose_forward_was_changed_goes_to_onnx(monkeypatch):
    automatic, native, onnx = (MemorySampler("CartPole-v1", engine=name) for name in ("auto", "native", "torch"))
    policy = rollmq.Policy(automatic.observation_space, automatic.action_space)
    assert [published(one, policy).startswith(MLP_PREFIX) for one in (automatic, native, onnx)] == [True, True, False]
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: x.sin())
    assert not published(automatic, policy).startswith(MLP_PREFIX)
    with pytest.raises(rollmq.UsageError, match="forward must have been patched"):
        native.publish(policy)


def test_a_damaged_policy_is_refused():
    sampler, rng = MemorySampler("Pendulum-v1"), np.random.default_rng(0)
    graph = published(sampler, rollmq.Policy(sampler.observation_space, sampler.action_space, hidden=[2]))
    changes = [{"widths": widths} for widths in ((), (3, 2), (3, 0, 2), (3, 1 << 40, 2), (4, 2, 2), (3, 2, 1))]
    changes += [{name: memoryview(bytes(8))} for name in ("normaliser", "weights", "units")]
    for damaged in (graph[:-1], *(encode_mlp(msgspec.structs.replace(decode_mlp(graph), **one)) for one in changes)):
        with pytest.raises(rollmq.Error, match="the policy is damaged"):
            load_network(damaged)
    ran = 0
    for _ in range(500):
        altered = bytearray(graph)
        altered[rng.integers(len(MLP_PREFIX), len(graph))] = rng.integers(256)
        try:
            ran += load_network(bytes(altered))([np.zeros((2, 3), np.float32)])[0].shape == (2, 2)
        except rollmq.Error:
            continue
    assert 0 < ran < 500
