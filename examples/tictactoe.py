"""Self-play in a turn-based game with action masks. Needs `pip install pettingzoo pygame-ce`."""

import sys
import tempfile
from typing import Any

import numpy as np
from pettingzoo.classic import tictactoe_v3

import rollmq


def tictactoe() -> Any:
    return tictactoe_v3.raw_env()


if __name__ == "__main__":
    size = {"iterations": 1, "envs": 2, "workers": 1} if "--quick" in sys.argv else {}
    with tempfile.TemporaryDirectory() as out:
        rollmq.train(tictactoe, self_play=10, out=out, **size)
        policy = rollmq.load(out)
    game, rng, wins = tictactoe(), np.random.default_rng(0), 0
    for number in range(100):
        game.reset()
        ours = game.agents[number % 2]
        while not game.terminations[ours]:
            obs = game.observe(game.agent_selection)
            legal = np.flatnonzero(obs["action_mask"])
            game.step(policy.act(obs) if game.agent_selection == ours else rng.choice(legal))
        wins += game.rewards[ours] > 0
    print(f"It won {wins} of 100 games against a random player.")
