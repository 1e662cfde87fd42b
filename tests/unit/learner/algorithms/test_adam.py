"""Our Adam, against torch's."""

import torch

from rollmq.learner.algorithms.common.adam import Adam


def test_our_adam_gives_the_bits_of_torchs():
    torch.manual_seed(0)
    start = [torch.randn(5, 3), torch.randn(4, dtype=torch.float64), torch.randn(2)]
    ours, theirs = ([value.clone().requires_grad_() for value in start] for _ in range(2))
    for weights, optimiser in (
        (ours, Adam(ours, 0.1, 1e-5)),
        (theirs, torch.optim.Adam(theirs, 0.1, eps=1e-5, fused=True)),
    ):
        for step in range(6):
            optimiser.zero_grad()
            sum(weight.sin().sum() for weight in weights[: 2 + step % 2]).backward()  # the last is not always used
            optimiser.param_groups[0]["lr"] *= 0.9
            optimiser.step()
            optimiser.load_state_dict(optimiser.state_dict())
    assert all(map(torch.equal, ours, theirs)) and not any(map(torch.equal, ours, start))
