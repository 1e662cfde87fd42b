"""The learner on a device that is not the CPU, which a mock stands in for. It has no float64, like Apple's GPUs."""

import subprocess
import sys

import pytest

from support.paths import ROOT

PROGRAM = """
import pytest, torch
from rollmq._api import startup
from rollmq.learner import devices
from rollmq.learner.algorithms.common import agent
from support import memory_fleet, mock_device
from support.device_runs import train
from support.training import saved_weights

with pytest.raises(RuntimeError, match="two devices"):
    torch.ones(2, device="mock") + torch.ones(2)
startup.StartedSampler = memory_fleet.StartedInMemory
mock_device.MockTensor.has_float64 = False
devices.WITHOUT_FLOAT64 = agent.WITHOUT_FLOAT64 = ("mock",)
torch.autograd.set_multithreading_enabled(False)
for name in ("nested", "dqn", "sac", "maml"):
    for device in ("mock", "cpu"):
        train(name, f"{name} {device}", device=device, iterations=1, envs=4, horizon=48)
    torch.testing.assert_close(saved_weights(f"{name} mock"), saved_weights(f"{name} cpu"), atol=1e-3, rtol=0)
"""


@pytest.mark.devices
def test_each_algorithm_learns_there_what_it_does_on_the_cpu(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
