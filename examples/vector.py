"""A Gymnasium vector env: one object steps many slots."""

import gymnasium as gym

import rollmq


def factory(num_envs: int) -> gym.vector.VectorEnv:
    return gym.make_vec("CartPole-v1", num_envs)


if __name__ == "__main__":
    with rollmq.Sampler(factory, envs=64, envs_per_instance=32, workers=1) as sampler:
        batch = sampler.collect(steps=6400)
        print(f"6400 steps gave {len(batch)} rows: this env spends a step on each reset, and that is no row")
        batch = sampler.collect(episodes=100)
        print(f"100 whole episodes of random play lasted {len(batch) / 100:.1f} steps on average")
