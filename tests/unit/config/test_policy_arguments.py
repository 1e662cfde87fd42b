import pytest
import torch

import rollmq

NETWORK = """
import torch

class Own(torch.nn.Sequential):
    def __init__(self, observation_space, action_space, widths, activation="Tanh"):
        assert widths == (5,), widths
        super().__init__(torch.nn.Linear(4, *widths), getattr(torch.nn, activation)(), torch.nn.Linear(*widths, 3))

    def forward(self, obs):
        out = super().forward(obs)
        return out[:, 1:], out[:, 0]
"""
SMALL = {"envs": 2, "horizon": 4, "out": "run", "policy": "own_network.py:Own"}


@pytest.fixture(autouse=True)
def network_file(write):
    write("own_network.py", NETWORK)


def test_the_factory_gets_them_in_the_learner_in_workers_and_after_a_resume():
    arguments = {"widths": (5,), "activation": "ReLU"}
    rollmq.train("CartPole-v1", iterations=1, worker_device="cpu", policy_args=arguments, **SMALL)
    assert rollmq.train("CartPole-v1", iterations=2, resume=True, out="run").steps == 16
    with pytest.raises(rollmq.UsageError, match="cannot change these settings: --policy-arg"):
        rollmq.train("CartPole-v1", iterations=3, resume=True, out="run", policy_args={"widths": (5,)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy_args": {"width": 5}}, "no parameter 'width'. Did you mean 'widths'"),
        ({}, "missing a required argument: 'widths'.*--policy-arg"),
        ({"policy_args": {"activation": torch.nn.ReLU}}, "cannot be stored with the run"),
        ({"policy_args": {"widths": 5}, "policy": None}, "Add --policy FILE.py:FACTORY"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", **SMALL | settings)
