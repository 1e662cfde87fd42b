"""Two agents that take turns: PettingZoo's tic-tac-toe. It needs `pip install pettingzoo pygame-ce`."""

from typing import Any

import rollmq


def factory() -> Any:
    from pettingzoo.classic.tictactoe.tictactoe import env

    return env()


if __name__ == "__main__":
    with rollmq.Sampler(factory, envs=4, workers=1) as sampler:
        batch = sampler.collect(episodes=100)
        for agent in ("player_1", "player_2"):
            rows = batch["agent"] == agent
            print(f"{agent} made {rows.sum()} random moves and won {(batch['reward'][rows] > 0).sum()} of 100 games")

        sampler.publish(opponents=[None])  # None plays at random; a policy here would be frozen
        batch = sampler.collect(episodes=100)
        print(f"Against an opponent only one agent gives rows: {batch['terminated'].sum()} trajectories")
