"""From a torch module to a worker that runs torch. Without a GPU, the CPU takes the GPU's path."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollmq
from rollmq.learner import devices
from rollmq.learner.algorithms import ppo
from rollmq.learner.algorithms.common import on_policy
from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.export import module_validation
from rollmq.learner.export.onnx_export import OnnxExporter
from rollmq.learner.export.torch_serialisation import TorchDeserialiser, TorchSerialiser
from rollmq.learner.policies.networks import ActorOnlyPolicy, CriticFreePolicy
from rollmq.learner.policies.normalisation import Normalised
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.inference.onnx_network import OnnxNetwork
from support.devices import DEVICES
from support.envs.single_agent import NESTED
from support.user_code.unexportable_policy import Bessel

BOX, CHOICE = spaces.Box(-2, 2, (4,)), spaces.Discrete(3)


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setattr(devices, "STAGED", ("cpu", "cuda"))
    monkeypatch.setattr(devices, "STAGED_BYTES", 0)
    monkeypatch.setattr(devices, "CHUNK_BYTES", 64)


def serialiser(obs=BOX, action=CHOICE, device="cpu", slots=4):
    return TorchSerialiser(describe_both(obs, action), SamplingSettings(envs=slots, worker_device=device).spec())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("build", "obs", "action"),
    [
        (rollmq.Policy, NESTED, NESTED),
        (rollmq.Policy, spaces.Box(0, 255, (4, 40, 40), np.uint8), CHOICE),
        (functools.partial(rollmq.Policy, hidden=[5], activation="relu", recurrent="lstm"), BOX, BOX),
        (functools.partial(ActorOnlyPolicy, hidden=(9, 9), activation="relu", recurrent=None), BOX, CHOICE),
        (CriticFreePolicy, BOX, BOX),
    ],
)
def test_a_built_in_policy_computes_in_torch_what_its_onnx_does(build, obs, action, device, staged):
    layouts, rng = PolicyLayouts(describe_both(obs, action)), np.random.default_rng(0)
    policy, serialise, deserialise = (
        Normalised(build(obs, action), layouts.obs, True),
        serialiser(obs, action),
        TorchDeserialiser(device, None),
    )
    policy.epsilon, inputs = torch.tensor(0.25), module_validation.probe(policy, layouts.obs, rng)
    old = deserialise(serialise(policy))
    before = old(inputs)
    module_validation.perturb(policy, rng)
    ours, onnx = deserialise(serialise(policy)), OnnxNetwork(OnnxExporter(layouts.spaces, OnnxNetwork)(policy))
    for got, wanted in zip(ours(inputs), onnx(inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 if device == "cpu" else 1e-2, rtol=1e-4)
    assert ours.info.epsilon == onnx.info.epsilon > 0.25
    assert np.array_equal(old(inputs)[0], before[0])  # a lag keeps old versions at work


def test_a_gpu_gets_a_batch_that_follows_the_runs_slots():
    def block(hidden=(64, 64), **run):
        return TorchDeserialiser("cpu", None)(serialiser(**run)(rollmq.Policy(BOX, CHOICE, hidden=hidden))).info.block

    assert [block(device="cuda", slots=slots) for slots in (1, 48, 64, 5000)] == [16, 64, 64, 256]
    assert block((33, 33), device="cuda", slots=64) == 64 and block(slots=5000) in (1, 16)


def test_a_module_of_ones_own_needs_its_factory_and_brings_its_numbers():
    module, obs = Bessel(BOX, CHOICE), torch.randn(7, 4)
    module.temperature = np.float32(0.25)
    data = serialiser()(module)
    assert b"Bessel" not in data and b"unexportable_policy" not in data
    np.testing.assert_allclose(
        TorchDeserialiser("cpu", Bessel)(data)([obs.numpy()])[0], module(obs)[0].detach(), atol=1e-5
    )
    with pytest.raises(rollmq.UsageError, match=r"module of your own\. .* --policy"):
        TorchDeserialiser("cpu", None)(data)
    with pytest.raises(rollmq.UsageError, match=r"For body.bias, the run's policy has shape \(8,\) and .* \(1,\)"):
        TorchDeserialiser("cpu", functools.partial(Bessel, width=1))(data)


def test_a_worker_whose_module_computes_something_else_says_so():
    class Projected(Bessel):
        def __init__(self, *both):
            super().__init__(*both)
            self.shift, self.temperature = torch.zeros(4), None

        def forward(self, obs):
            return super().forward(obs + self.shift)

    module, serialise, deserialise = Projected(BOX, CHOICE), serialiser(), TorchDeserialiser("cpu", Projected)
    module.temperature = 0.1
    deserialise(serialise(module))
    module.shift += 1
    with pytest.raises(rollmq.UsageError, match="register other tensors as buffers"):
        deserialise(serialise(module))


@pytest.mark.parametrize(
    "edit",
    [
        lambda policy: policy.actor.body.__setitem__(1, torch.nn.ELU()),
        lambda policy: policy.critic.head.register_forward_hook(lambda _, __, out: out + 1),
    ],
)
def test_a_built_in_policy_that_was_edited_counts_as_ones_own(edit):
    policy, obs = rollmq.Policy(BOX, CHOICE), torch.randn(9, 4)
    edit(policy)
    agent = Agent(policy, PolicyLayouts(describe_both(BOX, CHOICE)), ppo.ALGORITHM, ppo.Settings())
    torch.testing.assert_close(on_policy._forward(agent, [obs], None)[:2], policy(obs))
    with pytest.raises(rollmq.UsageError, match="module of your own"):
        TorchDeserialiser("cpu", None)(serialiser()(policy))


@pytest.mark.parametrize("forward", [lambda x: x - x.mean(0), lambda x: x + torch.rand_like(x)])
def test_a_module_that_mixes_rows_or_draws_numbers_is_refused(forward):
    with pytest.raises(rollmq.UsageError, match="treat rows separately"):
        serialiser(action=spaces.Discrete(4))(type("Own", (torch.nn.Module,), {"forward": staticmethod(forward)})())
