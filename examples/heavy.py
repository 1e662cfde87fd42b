"""Slow simulators, stepped side by side. Each is told its slot, from which it could take a port or a log folder."""

import time
from typing import Any

import gymnasium as gym

import rollmq


class Slow(gym.Wrapper):
    """Stands for a simulator at the other end of a socket."""

    def __init__(self, port: int) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.port = port

    def step(self, action: Any) -> tuple:
        time.sleep(0.005)
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs, reward, terminated, truncated, {"port": self.port}


def factory(slot: int) -> gym.Env:
    return Slow(port=9000 + slot)


if __name__ == "__main__":
    tables = []
    for concurrency in ("none", "threads"):  # "processes" is for envs that compute, crash or hang
        with rollmq.Sampler(factory, envs=8, workers=1, env_concurrency=concurrency, info_keys=["port"]) as sampler:
            sampler.collect(steps=8)
            started = time.perf_counter()
            tables.append(sampler.collect(steps=160).table)
            print(f"{concurrency}: {160 / (time.perf_counter() - started):.0f} steps/s")
    print("The same rows:", tables[0].equals(tables[1]))
