"""A batched simulator: cars share one road and one clock, finish separately, and are steered only at junctions."""

import numpy as np
from gymnasium import spaces

import rollmq


class Traffic:
    single_observation_space = spaces.Box(0, np.inf, (2,))  # the distance left, and the cars on the move
    single_action_space = spaces.Discrete(2)  # drive one block or two

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.left, self.driving = np.zeros(num_envs), np.zeros(num_envs, int)
        self.generators = [np.random.default_rng() for _ in range(num_envs)]

    def reset_envs(self, ids: np.ndarray, seeds: list[int] | None, tasks: list[dict] | None) -> rollmq.Steps:
        for index, car in enumerate(ids):
            if seeds:
                self.generators[car] = np.random.default_rng(seeds[index])
            self.left[car] = (tasks[index]["distance"] if tasks else 5) + self.generators[car].integers(3)
        self.driving[ids] = 0
        return rollmq.Steps(ids, self.observe(ids))

    def step_envs(self, ids: np.ndarray, actions: np.ndarray) -> rollmq.Steps:
        self.driving[ids] = actions + 1
        moving = self.driving > 0
        self.left[moving] -= 1
        self.driving[moving] -= 1
        stopped = np.flatnonzero(moving & ((self.driving == 0) | (self.left == 0)))
        return rollmq.Steps(stopped, self.observe(stopped), reward=-1.0, terminated=self.left[stopped] == 0)

    def observe(self, ids: np.ndarray) -> np.ndarray:
        return np.column_stack([self.left[ids], np.full(len(ids), (self.driving > 0).sum())])


def factory(num_envs: int) -> Traffic:
    return Traffic(num_envs)


if __name__ == "__main__":
    with rollmq.Sampler(factory, envs=8, envs_per_instance=4, workers=1) as sampler:
        sampler.publish(tasks=[{"distance": 3}, {"distance": 30}])
        batch = sampler.collect(episodes=16)
    for task in (0, 1):
        rows = batch["task"] == task
        print(f"task {task}: {batch['terminated'][rows].sum()} trips, {rows.sum()} decisions")
