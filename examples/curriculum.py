"""A curriculum: the corridor grows whenever the policy has mastered it."""

import sys
import tempfile

import gymnasium as gym
import numpy as np

import rollmq

LONGEST = 64


class Corridor(gym.Env):
    """Only the far end pays, and time is short, so a random walk solves only short corridors."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.length, self.position, self.steps = (options or {}).get("length", 4), 0, 0
        if not 1 <= self.length <= LONGEST:
            raise ValueError(f"the length must be from 1 to {LONGEST}")
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position, self.steps = max(self.position + (1 if action else -1), 0), self.steps + 1
        arrived = self.position >= self.length
        obs = np.array([min(self.position / self.length, 1)], np.float32)
        return obs, float(arrived), arrived, self.steps >= 2 * self.length, {}


if __name__ == "__main__":
    length, size = 4, {"iterations": 2, "workers": 1} if "--quick" in sys.argv else {"horizon": 2 * LONGEST}
    with tempfile.TemporaryDirectory() as out:
        for iteration in rollmq.iterate(Corridor, tasks=[{"length": length}], out=out, **size):
            (solved,) = iteration.metrics["task_returns"]  # of this iteration alone, unlike mean_return
            print(f"iteration {iteration.metrics['iteration']}: length {length}, {solved:.0%} solved")
            if solved > 0.9:
                if length == LONGEST:
                    break
                length *= 2
                iteration.set_tasks([{"length": length}])
