"""The built-in networks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rollmq

BOX, CHOICE = spaces.Box(-1, 1, (4,)), spaces.Discrete(4)


def shake(module):
    with torch.no_grad():
        for weight in module.parameters():
            weight += torch.randn_like(weight) * 0.02


def test_images_get_a_cnn_and_only_they_do():
    def convolves(shape, dtype=np.uint8):
        policy = rollmq.Policy(spaces.Box(0, 255, shape, dtype), CHOICE)
        return [layer.in_channels for layer in policy.modules() if isinstance(layer, nn.Conv2d)][:1]

    assert [convolves(shape) for shape in ((4, 84, 84), (84, 84, 3), (84, 84), (7, 7, 3), (128,))] == [
        [4],
        [3],
        [1],
        [],
        [],
    ]


@pytest.mark.parametrize("rows", [5, 500])  # on either side of the switch to a quicker tanh
@pytest.mark.parametrize("options", [{}, {"recurrent": "gru"}, {"hidden": (40, 7, 64)}])
def test_fused_layers_give_the_values_and_gradients_of_plain_ones(rows, options):
    torch.manual_seed(0)
    policy, obs = rollmq.Policy(BOX, BOX, **options), torch.randn(rows, 4, requires_grad=True)
    shake(policy)
    state = torch.randn(rows, policy.state_size) if policy.state_size else None
    ours, plain = policy._forward(obs, state, fuse=True), policy(obs, state)
    pulls = [torch.randn_like(part) / rows for part in plain]
    assert str(ours[1].grad_fn.next_functions).count("_Layers") == (state is None)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, [obs, *policy.parameters()], pulls) for y in (ours, plain)))
