"""Each use of torch's private names, against the public way. Adam's step is tested with Adam."""

import pytest
import torch
from torch import nn

from rollmq.learner.torch_internals import (
    hooks_of,
    lerp_in_place,
    multiply_in_place,
    own_buffers,
    own_weights,
    total_norm,
)


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in ((5, 3), (4,), ())]


def test_the_total_norm_is_torchs():
    assert total_norm([torch.tensor([3.0, 4.0]), torch.tensor(12.0)]) == 13
    assert torch.equal(total_norm(tensors(0)), nn.utils.get_total_norm(tensors(0)))


def test_the_operations_on_lists_equal_those_on_single_tensors():
    multiply_in_place(scaled := tensors(0), torch.tensor(0.3))
    assert all(torch.equal(ours, one * torch.tensor(0.3)) for ours, one in zip(scaled, tensors(0), strict=True))
    lerp_in_place(moved := tensors(0), tensors(1), 0.3)
    assert all(map(torch.equal, moved, map(torch.lerp, tensors(0), tensors(1), [0.3] * 3)))


@pytest.mark.parametrize("module", [nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False, track_running_stats=False)])
def test_a_modules_own_tensors_are_torchs(module):
    assert own_weights(module) == list(module.named_parameters(recurse=False))
    assert own_buffers(module) == list(module.named_buffers(recurse=False))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_each_kind_of_hook_is_found(kind):
    module = nn.Linear(1, 1)
    with getattr(module, f"register_{kind}_hook")(lambda *_: None):
        assert len(hooks_of(module)) == 1
    assert not hooks_of(module)
