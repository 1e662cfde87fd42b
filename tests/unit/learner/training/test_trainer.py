"""What a run says of its network and its devices."""

import logging

import pytest
import torch

import rollmq
from rollmq.learner.algorithms.common import on_policy
from rollmq.learner.export import torch_serialisation
from rollmq.learner.training import torch_engine
from rollmq.learner.training import trainer as trainer_module
from rollmq.learner.training.trainer_config import TrainerConfig
from support.envs.single_agent import Counter
from support.training import trainer

SHORT = {"envs": 2, "horizon": 4, "iterations": 1, "out": "run"}


def test_the_networks_size_is_logged_and_a_large_one_is_warned_of(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "rollmq")
    trainer(Counter)
    monkeypatch.setattr(trainer_module, "LARGE_POLICY_MB", 0.01)
    trainer(Counter)
    small, large = (record for record in caplog.records if "parameters" in record.message)
    assert (small.levelname, small.message) == ("INFO", "The policy has 8,771 parameters (0.04 MB)")
    assert large.levelname == "WARNING" and "ResizeObservation" in large.message


@pytest.fixture
def cpu_for_gpu(monkeypatch):
    monkeypatch.setattr(TrainerConfig, "device", "cpu")
    monkeypatch.setattr(torch_serialisation, "usable_device", lambda *_: torch.device("cpu"))


@pytest.mark.parametrize(
    ("setting", "device", "exact"),
    [
        ("device", "cpu", True),
        ("device", "cuda:1", False),
        ("device", "mps", False),
        ("worker_device", "cpu", True),
        ("worker_device", "cuda", False),
        ("worker_device", "cuda:1", False),
    ],
)
def test_only_devices_that_repeat_their_bits_are_claimed_to_be_exact(setting, device, exact, cpu_for_gpu):
    result = rollmq.train(Counter, **SHORT, **{setting: device})
    assert result.bit_exact == exact
    assert exact or result.inexact_reasons[0].startswith(f"--{setting.replace('_', '-')} is {device}")


def test_nor_does_sampling_on_a_gpu_claim_it(run_cli, cpu_for_gpu):
    rollmq.train("CartPole-v1", **SHORT)
    command = "sample CartPole-v1 --policy run --envs 2 --horizon 4 --steps 8 --worker-device cuda --json"
    assert '"bit_exact":false' in run_cli(*command.split()).out.replace(" ", "")


def test_an_update_obeys_a_hook_that_was_added_during_the_run():
    run = trainer(Counter)
    run.iterate(None, 0.0)
    agent = run.agents["default"]
    agent.policy.module.critic.head.register_forward_hook(lambda _, __, out: out * 0 + 7)
    assert (on_policy.estimate_advantages(agent, run.batches["default"]).value == 7).all()


def test_an_operation_that_the_last_update_found_inexact_is_in_the_summary(monkeypatch):
    monkeypatch.setattr(torch_engine, "update", lambda _, agent, *__: agent.inexact_operations.add("median CUDA") or {})
    result = rollmq.train(Counter, envs=2, horizon=4, iterations=1, engine="torch")
    assert not result.bit_exact and "uses median CUDA" in result.inexact_reasons[0]
