"""MAML on 2D navigation (Finn et al. 2017): a point must reach a goal that only the reward reveals."""

import math
import sys
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np

import rollmq

REACH, CLOSE_ENOUGH, MAX_STEPS = 0.1, 0.01, 100


class Navigation(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(-REACH, REACH, (2,), np.float32)  # rollmq clips actions to these bounds
    goal = (0.0, 0.0)

    def set_task(self, task: dict[str, Any]) -> None:
        x, y = task["goal"]
        self.goal = (float(x), float(y))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.x, self.y, self.steps = 0.0, 0.0, 0
        return np.zeros(2, np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        dx, dy = action.tolist()
        self.x, self.y, self.steps = self.x + dx, self.y + dy, self.steps + 1
        distance = math.dist((self.x, self.y), self.goal)
        return np.array([self.x, self.y], np.float32), -distance, distance < CLOSE_ENOUGH, self.steps >= MAX_STEPS, {}


def sample_tasks(rng: np.random.Generator) -> list[dict[str, Any]]:
    return [{"goal": goal} for goal in rng.uniform(-0.5, 0.5, (20, 2)).tolist()]


if __name__ == "__main__":
    size = {"iterations": 100, "envs": 400}  # a slot for each episode, so that inference runs on many rows at once
    if "--quick" in sys.argv:
        size = {"iterations": 1, "envs": 20, "workers": 1, "episodes_per_iteration": 40, "max_episode_steps": 5}
    with tempfile.TemporaryDirectory() as out:
        for iteration in rollmq.iterate(Navigation, algo="maml", tasks=sample_tasks, out=out, **size):
            print(
                "{iteration}: {return_before_adaptation:.1f} before, {mean_return:.1f} after".format(
                    **iteration.metrics
                )
            )
