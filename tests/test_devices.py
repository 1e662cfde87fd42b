"""Workers that run torch, and uploads to a device. Without a GPU, the CPU takes the GPU's path."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, until
from envs import NESTED
from gymnasium import spaces
from memory import STORM, MemorySampler, fingerprint
from modules import Bessel

import rollmq
from rollmq._cli.commands.evaluate import evaluate
from rollmq.learner import devices
from rollmq.learner.algorithms import ppo
from rollmq.learner.algorithms.common import on_policy
from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.export import validation
from rollmq.learner.export.onnx_export import OnnxExporter
from rollmq.learner.export.torch_serialisation import TorchDeserialiser, TorchSerialiser
from rollmq.learner.policies.networks import ActorOnlyPolicy, ScaledActionPolicy
from rollmq.learner.policies.normalisation import Normalised
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.settings import SamplingSettings
from rollmq.schemas.spaces.gymnasium_spaces import describe_both
from rollmq.workers.inference.onnx_network import OnnxNetwork

BOX, CHOICE = spaces.Box(-2, 2, (4,)), spaces.Discrete(3)
SMALL = {"envs": 4, "horizon": 16, "steps": 192, "set": {"epochs": 2}}
BESSEL = f"{ROOT}/tests/modules.py:Bessel"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setattr(devices, "STAGED", ("cpu", "cuda"))
    monkeypatch.setattr(devices, "STAGED_BYTES", 0)
    monkeypatch.setattr(devices, "CHUNK_BYTES", 64)


def packer(obs=BOX, action=CHOICE, device="cpu", slots=4):
    return TorchSerialiser(describe_both(obs, action), SamplingSettings(envs=slots, worker_device=device).spec())


@pytest.mark.parametrize("device", DEVICES)
def test_an_upload_is_a_copy_of_any_array(device, staged):
    upload, numbers = devices.Uploader(torch.device(device)), np.arange(210).reshape(5, 6, 7)
    for array in (
        numbers.astype(np.uint8),
        numbers / 7,
        numbers % 2 > 0,
        numbers[:, ::2].T,
        numbers[:0],
        np.array(3.0),
    ):
        kept, tensor = array.copy(), upload(array)
        array[...] = 0
        assert tensor.device.type == device
        np.testing.assert_array_equal(tensor.cpu().numpy(), kept, strict=True)


def test_staged_uploads_change_no_bit_of_a_run(request):
    plain = rollmq.train("Pendulum-v1", workers=1, **SMALL)
    request.getfixturevalue("staged")
    assert rollmq.train("Pendulum-v1", workers=1, **SMALL).weights_sha256 == plain.weights_sha256


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("build", "obs", "action"),
    [
        (rollmq.Policy, NESTED, NESTED),
        (rollmq.Policy, spaces.Box(0, 255, (4, 40, 40), np.uint8), CHOICE),
        (functools.partial(rollmq.Policy, hidden=[5], activation="relu", recurrent="lstm"), BOX, BOX),
        (functools.partial(ActorOnlyPolicy, hidden=(9, 9), activation="relu", recurrent=None), BOX, CHOICE),
        (ScaledActionPolicy, BOX, BOX),
    ],
)
def test_a_built_in_policy_computes_in_torch_what_its_onnx_does(build, obs, action, device, staged):
    layouts, rng = PolicyLayouts(describe_both(obs, action)), np.random.default_rng(0)
    policy, pack, unpack = (
        Normalised(build(obs, action), layouts.obs, True),
        packer(obs, action),
        TorchDeserialiser(device, None),
    )
    policy.epsilon, inputs = torch.tensor(0.25), validation.probe(policy, layouts.obs, rng)
    old = unpack(pack(policy))
    before = old(inputs)
    validation.perturb(policy, rng)
    ours, onnx = unpack(pack(policy)), OnnxNetwork(OnnxExporter(layouts.spaces, OnnxNetwork)(policy))
    for got, wanted in zip(ours(inputs), onnx(inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 if device == "cpu" else 1e-2, rtol=1e-4)
    assert ours.info.epsilon == onnx.info.epsilon > 0.25
    assert np.array_equal(old(inputs)[0], before[0])  # a lag keeps old versions at work


def test_a_gpu_gets_a_batch_that_follows_the_runs_slots():
    def block(hidden=(64, 64), **run):
        return TorchDeserialiser("cpu", None)(packer(**run)(rollmq.Policy(BOX, CHOICE, hidden=hidden))).info.block

    assert [block(device="cuda", slots=slots) for slots in (1, 48, 64, 5000)] == [16, 64, 64, 256]
    assert block((33, 33), device="cuda", slots=64) == 64 and block(slots=5000) in (1, 16)


def test_a_module_of_ones_own_needs_its_factory_and_brings_its_numbers():
    module, obs = Bessel(BOX, CHOICE), torch.randn(7, 4)
    module.temperature = np.float32(0.25)
    data = packer()(module)
    assert b"Bessel" not in data and b"modules" not in data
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

    module, pack, unpack = Projected(BOX, CHOICE), packer(), TorchDeserialiser("cpu", Projected)
    module.temperature = 0.1
    unpack(pack(module))
    module.shift += 1
    with pytest.raises(rollmq.UsageError, match="register other tensors as buffers"):
        unpack(pack(module))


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
        TorchDeserialiser("cpu", None)(packer()(policy))


@pytest.mark.parametrize("forward", [lambda x: x - x.mean(0), lambda x: x + torch.rand_like(x)])
def test_a_module_that_mixes_rows_or_draws_numbers_is_refused(forward):
    with pytest.raises(rollmq.UsageError, match="treat rows separately"):
        packer(action=spaces.Discrete(4))(type("Own", (torch.nn.Module,), {"forward": staticmethod(forward)})())


def test_a_storm_changes_no_byte_of_what_torch_samples():
    calm, stormy = (
        MemorySampler("Pendulum-v1", envs=21, worker_device="cpu", **fleet)
        for fleet in ({}, {"workers": 3, "weather": dataclasses.replace(STORM, crash=0.1)})
    )
    policy = rollmq.Policy(calm.observation_space, calm.action_space, recurrent="gru")
    for _ in range(3):
        validation.perturb(policy, np.random.default_rng(0))
        calm.publish(policy), stormy.publish(policy)
        assert fingerprint(calm.collect(210)) == fingerprint(stormy.collect(210))
    assert stormy.fleet.crashes


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_that_does_not_export_trains_resumes_and_plays(device, cli, redis, caplog):
    settings = SMALL | {"policy": BESSEL, "device": device, "worker_device": device}
    where = "--redis", redis.url
    fleet = [cli("broker", *where), cli("worker", "CartPole-v1", "--policy", BESSEL, *where)]
    with pytest.raises(rollmq.UsageError, match=r"(?s)cannot be exported.*--worker-device cpu"):
        rollmq.train("CartPole-v1", workers=1, **settings | {"worker_device": None})
    for _ in rollmq.iterate("CartPole-v1", workers=1, out="run", **settings):
        break
    assert caplog.text.count("no ONNX file") == 1 and "policy.onnx" not in os.listdir("run")
    resumed = rollmq.train(out="run", resume=True, workers=0, redis=redis.url)
    whole = rollmq.train("CartPole-v1", workers=0, redis=redis.url, **settings)
    assert resumed.weights_sha256 == whole.weights_sha256 or device == "cuda"
    for command in fleet:
        command.stop()
    assert cli("eval", "run", "--episodes", 2, "--workers", 1, "--json").summary()["mean_return"] > 5
    for path in ("run", "run/policy.onnx"):
        with pytest.raises(rollmq.UsageError, match="does not export to ONNX"):
            rollmq.load(path)
    (stored := Path("run/settings.json")).write_text(stored.read_text().replace("modules.py", "moved.py"))
    with pytest.raises(rollmq.UsageError, match=r"no file .*moved\.py.*run/settings\.json"):
        evaluate(Path("run"), None, {})
    with pytest.raises(rollmq.UsageError, match=r"factory\(observation_space, action_space\), but too many"):
        rollmq.train("CartPole-v1", policy=lambda: None)
    with pytest.raises(rollmq.Timeout, match=r"rollmq worker CartPole-v1 --policy \S+:Bessel"):
        rollmq.train("CartPole-v1", workers=0, redis=redis.url, run="alone", wait=0.2, **settings)


def test_a_sampler_hands_its_factory_to_its_workers_and_a_stranger_without_one_leaves(cli, redis):
    stranger = cli("worker", "CartPole-v1", "--redis", redis.url)
    settings = {"envs": 2, "workers": 1, "worker_device": "cpu", "redis": redis.url}
    with rollmq.Sampler("CartPole-v1", policy=lambda *both: Bessel(*both, width=3), **settings) as sampler:
        sampler.publish(policy := Bessel(sampler.observation_space, sampler.action_space, width=3))
        until(lambda: sampler.collect(8) and stranger.process.poll() is not None)
        batch = sampler.collect(40).to_torch()
        logp = rollmq.Distribution(sampler.action_space, policy(batch["obs"])[0]).log_prob(batch["action"])
    torch.testing.assert_close(logp, batch["logp"])
    assert "--policy FILE.py:FACTORY" in stranger.wait(2).err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"worker_device": "cuda:99"}, "Cannot use --worker-device cuda:99"),
        ({"worker_device": "cpu", "external": True}, "get the policy as ONNX"),
        ({"worker_device": "gpu"}, "is cpu, cuda or cuda:N"),
        ({"worker_device": "cpu", "policy": torch.nn.Linear(4, 2)}, "already built"),
        ({"policy": Bessel}, "Give a module to publish"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.Sampler("CartPole-v1", envs=1, **settings)
