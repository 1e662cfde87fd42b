"""A task that needs memory: a cue is shown once, and must be repeated five steps later."""

import sys
import tempfile

import gymnasium as gym
import numpy as np

import rollmq

DELAY = 5


class Recall(gym.Env):
    """Observes (cue, whether to answer now). The right answer pays 1 and the wrong one -1, so guessing earns 0."""

    observation_space = gym.spaces.Box(-1, 1, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.steps += 1
        if self.steps > DELAY:
            return np.zeros(2, np.float32), 1.0 if action == self.cue else -1.0, True, False, {}
        return np.array([0, self.steps == DELAY], np.float32), 0.0, False, False, {}


if __name__ == "__main__":
    size = {"iterations": 1, "envs": 2, "workers": 1} if "--quick" in sys.argv else {"steps": 20_000}
    for recurrent in ("gru", None):
        with tempfile.TemporaryDirectory() as out:
            result = rollmq.train(Recall, set={"recurrent": recurrent}, out=out, **size)
        print(f"{recurrent or 'mlp'}: {result.mean_return:.2f}")
