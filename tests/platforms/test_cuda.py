"""The learner and the workers on a real GPU. benchmarks/gpu.py runs these."""

import functools
import ipaddress
import warnings

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import rollmq
from rollmq.learner import devices
from rollmq.learner.training.ranks import distributed
from support.device_runs import RUNS, SMALL, Frames, Own, train
from support.devices import ON_CUDA
from support.processes import free_port
from support.training import metrics

pytestmark = ON_CUDA


def numbers(line):
    found = {key: value for key, value in line.items() if isinstance(value, float) and key != "steps_per_second"}
    for name, own in line.get("policies", {}).items():
        found |= {f"{name}/{key}": value for key, value in numbers(own).items()}
    return found


@pytest.mark.parametrize("name", RUNS)
def test_a_learner_on_the_gpu_repeats_its_bits_across_workers_and_a_resume(name):
    whole = train(name, "whole")
    env, settings = RUNS[name]
    for iteration in rollmq.iterate(env, out="parts", iterations=3, workers=2, device="cuda", **SMALL | settings):
        assert iteration.metrics["iteration"] == 1
        break
    resumed = train(name, "parts", resume=True)
    assert resumed.weights_sha256 == whole.weights_sha256
    assert not [reason for reason in whole.inexact_reasons if "deterministically" in reason]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", [name for name in RUNS if name != "sac"])
def test_its_first_update_is_the_cpus_but_for_rounding(name):
    """SAC's update draws noise on its device, and is therefore another."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        train(name, "gpu", iterations=1), train(name, "cpu", iterations=1, device="cpu")
    assert numbers(metrics("gpu")[0]) == pytest.approx(numbers(metrics("cpu")[0]), rel=0.02, abs=2e-3)


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "maml", "images", "nested", "sequences", "lstm", "self-play"])
def test_workers_on_the_gpu_act_as_those_on_the_cpu(name):
    on_gpu = train(name, "gpu", worker_device="cuda", record=True, iterations=2)
    train(name, "cpu", record=True, iterations=1)
    ours, theirs = (next(iter(rollmq.read(folder))) for folder in ("gpu", "cpu"))
    np.testing.assert_allclose(ours["logp"], theirs["logp"], atol=2e-3)
    np.testing.assert_allclose(ours["reward"], theirs["reward"], atol=2e-3)
    assert not on_gpu.bit_exact


@pytest.mark.parametrize(("body", "operation"), [("median", "median"), ("attention", "attention")])
def test_an_operation_without_a_deterministic_kernel_is_named(body, operation):
    for out in ("first", "second"):  # torch gives some warnings only once in a process
        with warnings.catch_warnings(record=True) as shown:
            result = train("ppo", out, policy=functools.partial(Own, body=body), iterations=1, worker_device="cpu")
        assert not result.bit_exact and operation in result.inexact_reasons[-1].lower()
        assert not [one for one in shown if "determinis" in str(one.message)]


def test_a_run_from_the_gpu_is_loaded_and_trained_on_without_one():
    result = train("images", "gpu")
    assert all(weight.is_cpu for weight in rollmq.load_module("gpu").parameters())
    assert rollmq.evaluate("gpu", Frames, episodes=2).episodes == 2
    assert train("images", "cpu", device="cpu", init_from=result.out).bit_exact


@pytest.mark.parametrize("worker_device", [None, "cuda"])
def test_a_learner_of_ones_own_publishes_from_the_gpu(worker_device):
    with rollmq.Sampler(Frames, envs=4, workers=1, worker_device=worker_device) as sampler:
        policy = rollmq.Policy(sampler.observation_space, sampler.action_space).cuda()
        for _ in range(2):
            with torch.no_grad():
                for weight in policy.parameters():
                    weight += 0.01 * torch.randn_like(weight)
            sampler.publish(policy)
            batch = sampler.collect(64).to_torch("cuda")
            logp = rollmq.Distribution(sampler.action_space, policy(batch["obs"])[0]).log_prob(batch["action"])
            torch.testing.assert_close(logp, batch["logp"], atol=5e-3, rtol=0)


def test_an_upload_is_whole_although_the_gpu_is_busy_with_the_last():
    upload, busy = devices.Uploader(torch.device("cuda")), torch.randn(4096, 4096, device="cuda")
    sums = []
    for value in range(40):
        tensor = upload(np.full(10_000_000, value, np.uint8))
        for _ in range(4):
            busy @ busy
        sums.append(tensor.sum())
        del tensor
    assert [int(one) for one in sums] == [value * 10_000_000 for value in range(40)]


def test_nccl_averages_gradients_and_listens_on_the_loopback_alone(monkeypatch):
    """With one rank, as there may be only one GPU."""
    outward = next((name for name in psutil.net_if_addrs() if name != "lo"), "eth0")
    job = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in (job | {"NCCL_SOCKET_IFNAME": outward, "GLOO_SOCKET_IFNAME": outward}).items():
        monkeypatch.setenv(name, str(value))
    weight = nn.Parameter(torch.tensor([2.0, 3.0], device="cuda:0"))
    with distributed.joined(1, "cuda:0", 60, insecure=False):
        distributed.averaging([weight])(weight.square().sum()).backward()
        distributed.broadcast_buffers(nn.BatchNorm1d(2).cuda())
        assert weight.grad.tolist() == [4, 6] and [*map(bytes, distributed.gather_bytes(b"mine", 1))] == [b"mine"]
        listening = [one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"]
    # The store's port is torchrun's in a real run.
    hosts = [address.ip for address in listening if address.port != job["MASTER_PORT"]]
    assert len(hosts) > 1 and all(ipaddress.ip_address(host).is_loopback for host in hosts), listening
