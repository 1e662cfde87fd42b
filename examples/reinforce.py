"""An algorithm of your own: rollmq train CartPole-v1 --algo examples/reinforce.py"""

import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

import rollmq


@dataclass
class Settings:
    lr: float = 0.01
    gamma: float = 0.98


def update(agent: Any, batch: rollmq.Batch, settings: Settings, context: Any) -> dict[str, Any]:
    """REINFORCE. A return that the end of the batch cuts short is used as it is."""
    returns = batch["reward"].copy()
    goes_on = (np.diff(batch["slot"]) == 0) & (np.diff(batch["episode"]) == 0)
    for row in np.flatnonzero(goes_on)[::-1]:
        returns[row] += settings.gamma * returns[row + 1]
    data = batch.to_torch(agent.device)
    params, _ = agent.policy(data["obs"])
    logp = rollmq.Distribution(agent.action_space, params).log_prob(data["action"])
    loss = -(logp * logp.new_tensor((returns - returns.mean()) / (returns.std() + 1e-8))).mean()
    agent.descend(loss)
    return {"loss": loss}


if __name__ == "__main__":
    steps = 2048 if "--quick" in sys.argv else 200_000
    with tempfile.TemporaryDirectory() as out:
        print(rollmq.train("CartPole-v1", algo=__file__, horizon=256, steps=steps, out=out).mean_return)
