"""Workers that run torch. Without a GPU, the CPU takes the GPU's path."""

import os
from pathlib import Path

import pytest
import torch

import rollmq
from rollmq._cli.commands.evaluate import evaluate
from support.devices import DEVICES
from support.paths import SUPPORT
from support.processes import until
from support.training import saved_weights
from support.user_code.unexportable_policy import Bessel

SMALL = {"envs": 4, "horizon": 16, "steps": 192, "set": {"epochs": 2}}
BESSEL = f"{SUPPORT}/user_code/unexportable_policy.py:Bessel"
TOLERANCE = {"cpu": 0, "cuda": 1e-5}  # a GPU's kernels may differ in their last bits; one update moves a weight by 1e-4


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
    ours, theirs = saved_weights(resumed.out), saved_weights(whole.out)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE[device])
    assert ours and resumed.steps == whole.steps
    if device == "cpu":
        assert resumed.weights_sha256 == whole.weights_sha256
    for command in fleet:
        command.stop()
    assert cli("eval", "run", "--episodes", 2, "--workers", 1, "--json").summary()["mean_return"] > 5
    for path in ("run", "run/policy.onnx"):
        with pytest.raises(rollmq.UsageError, match="does not export to ONNX"):
            rollmq.load(path)
    (stored := Path("run/settings.json")).write_text(stored.read_text().replace("unexportable_policy.py", "moved.py"))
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
