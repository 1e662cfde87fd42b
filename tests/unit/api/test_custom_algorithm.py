"""Training with an algorithm of the user's own."""

import dataclasses
from types import SimpleNamespace

import pytest

import rollmq
from support.training import metrics


def test_an_algorithm_of_ones_own_gets_settings_checkpoints_and_metrics():
    class Own:
        @dataclasses.dataclass
        class Settings:
            lr: float = 0.1
            pull: float = 1.0

        @staticmethod
        def update(agent, batch, settings, context):
            params, _ = agent.policy(batch.to_torch(agent.device)["obs"])
            agent.descend(loss := settings.pull * (params[:, 0] - params[:, 1]).mean())
            return {"loss": loss, "pull": settings.pull}

    settings = {"algo": Own, "envs": 2, "horizon": 8, "workers": 1, "set": {"pull": 2, "hidden": [4]}}
    unbroken = rollmq.train("CartPole-v1", out="unbroken", iterations=6, **settings)
    rollmq.train("CartPole-v1", out="run", iterations=3, **settings)
    with pytest.raises(rollmq.UsageError, match="algo was a Python callable"):
        rollmq.train(out="run", resume=True)
    assert rollmq.train(out="run", resume=True, iterations=6, algo=Own).weights_sha256 == unbroken.weights_sha256
    assert metrics("run")[-1]["pull"] == 2 and metrics("run")[-1]["loss"] < -1 and rollmq.load("run").act([0] * 4) == 1


@pytest.mark.parametrize(
    ("update", "lr", "message"),
    [
        (lambda self, agent, batch, settings, context: {}, 0.1, "takes no `self`"),
        (lambda *_: {"steps": 7}, 0.1, "'steps', a metric of the run's own"),
        (lambda *_: {}, -1.0, "optimiser refuses its settings"),
    ],
)
def test_mistakes_in_an_algorithm_of_ones_own_are_named(update, lr, message):
    algo = SimpleNamespace(Settings=dataclasses.make_dataclass("Settings", [("lr", float, lr)]), update=update)
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", algo=type("Own", (), vars(algo)), envs=1, steps=64)
