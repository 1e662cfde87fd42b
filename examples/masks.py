"""An action mask and a score, both from `info`: visit five towns, and none of them twice."""

import gymnasium as gym
import numpy as np

import rollmq

TOWNS = 5


class Tour(gym.Env):
    observation_space = gym.spaces.Dict(here=gym.spaces.Discrete(TOWNS), visited=gym.spaces.MultiBinary(TOWNS))
    action_space = gym.spaces.Discrete(TOWNS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.here, self.distance = self.np_random.integers(TOWNS), 0
        self.visited = np.arange(TOWNS) == self.here
        return {"here": self.here, "visited": self.visited}, {"action_mask": ~self.visited}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        assert not self.visited[action]
        leg, self.here, self.visited[action] = abs(action - self.here), action, True
        self.distance += leg
        done = bool(self.visited.all())
        info = {"distance": self.distance} if done else {"action_mask": ~self.visited}
        return {"here": self.here, "visited": self.visited}, -float(leg), done, False, info


def factory() -> Tour:
    return Tour()


if __name__ == "__main__":
    with rollmq.Sampler(factory, envs=4, workers=1, info_keys=["distance"]) as sampler:
        batch = sampler.collect(episodes=100)
    print("Choices at each step of a tour:", batch["action_mask"][: TOWNS - 1].sum(1))
    print(f"Mean distance of a random tour: {np.nanmean(batch['distance']):.1f}")
