"""`rollmq.Distribution`, against torch's distributions."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

import rollmq
from rollmq.schemas.spaces.gymnasium_spaces import action_layout
from rollmq.workers.inference.action_sampling import ActionSampler


def actions_for(space):
    return ActionSampler(action_layout(space).as_sampled())


@pytest.mark.parametrize(
    ("space", "reference"),
    [
        (spaces.Discrete(4), lambda p: distributions.Categorical(logits=p)),
        (spaces.MultiBinary(4), lambda p: distributions.Independent(distributions.Bernoulli(logits=p), 1)),
        (
            spaces.MultiDiscrete([2, 2]),
            lambda p: distributions.Independent(distributions.Categorical(logits=p.view(-1, 2, 2)), 1),
        ),
        (
            spaces.Box(-1, 1, (2,)),
            lambda p: distributions.Independent(distributions.Normal(p[:, :2], p[:, 2:].exp()), 1),
        ),
    ],
)
def test_distributions_agree_with_torchs(space, reference):
    torch.manual_seed(0)
    p, q = torch.randn(2, 9, 4)
    ours, action = rollmq.Distribution(space, p), reference(p).sample()
    torch.testing.assert_close(ours.log_prob(action), reference(p).log_prob(action))
    torch.testing.assert_close(ours.entropy(), reference(p).entropy())
    torch.testing.assert_close(
        ours.kl(rollmq.Distribution(space, q)), distributions.kl_divergence(reference(p), reference(q))
    )
    worker_logp = actions_for(space).logp(p.numpy(), [action.numpy().astype(space.dtype)])
    np.testing.assert_allclose(worker_logp, reference(p).log_prob(action), rtol=1e-5, atol=1e-6)
