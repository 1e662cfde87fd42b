"""torch has a few operations without a deterministic kernel on the CPU too, and treats them as it does a GPU's."""

import warnings

import torch
from torch.backends import cudnn

from rollmq.learner.deterministic_kernels import deterministic_kernels


def test_such_an_operation_is_noted_each_time_and_the_programs_settings_come_back(monkeypatch):
    monkeypatch.setattr(cudnn, "benchmark", True)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            with deterministic_kernels(lacking := set()):
                assert torch.are_deterministic_algorithms_enabled() and not cudnn.benchmark
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
                warnings.warn("the module's own", stacklevel=1)
            assert lacking == {"put_"}
    assert [str(one.message) for one in shown] == ["the module's own"]
    assert cudnn.benchmark and not (torch.are_deterministic_algorithms_enabled() or torch.is_warn_always_enabled())
