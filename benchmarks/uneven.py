"""Training on the workload "uneven", beside Stable-Baselines3 and the bare envs. Needs the extra "bench"."""

import argparse
import contextlib
import multiprocessing
import random
import tempfile
import time

import gymnasium
from common import EPOCHS, HORIZON, WORKERS, command, finish, last_json, spread

SLOTS = 16
BATCH = SLOTS * HORIZON


class Uneven(gymnasium.Wrapper):
    """CartPole behind a wait that is lognormal, with a mean of 10 ms and a sigma of 1."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.waits = random.Random()

    def step(self, action):
        time.sleep(self.waits.lognormvariate(-0.5, 1) / 100)
        return super().step(action)


def bare_slot(seconds):
    env, steps = Uneven(), 0
    env.reset()
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        steps += 1
        if any(env.step(steps % 2)[2:4]):
            env.reset()
    return steps / elapsed


def limit(seconds):
    with multiprocessing.get_context("fork").Pool(SLOTS) as pool:
        return sum(pool.map(bare_slot, [seconds] * SLOTS, chunksize=1))


def stable_baselines3(iterations):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import SubprocVecEnv

    torch.set_num_threads(1)
    with contextlib.closing(SubprocVecEnv([Uneven] * SLOTS, start_method="fork")) as envs:
        model = PPO("MlpPolicy", envs, n_steps=HORIZON, batch_size=BATCH // 4, n_epochs=EPOCHS, device="cpu")
        model.learn(BATCH)
        started = time.perf_counter()
        model.learn(iterations * BATCH, reset_num_timesteps=False)
        return iterations * BATCH / (time.perf_counter() - started)


def rollmq_rate(iterations, *mode):
    with tempfile.TemporaryDirectory() as out:
        size = ["--envs", SLOTS, "--horizon", HORIZON, "--workers", WORKERS, "--iterations", 1 + iterations]
        ppo = ["--set", f"epochs={EPOCHS}", "--set", f"minibatch={BATCH // 4}"]
        train = command("train", f"{__file__}:Uneven", *size, *ppo, *mode, "--env-concurrency", "threads")
        return last_json([*train, "--out", out, "--json"])["steps_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    turns = {
        "limit": lambda: limit(10),
        "sb3": lambda: stable_baselines3(4),
        "strict": lambda: rollmq_rate(12),
        "--lag 1": lambda: rollmq_rate(12, "--lag", 1),
        "--stream": lambda: rollmq_rate(15, "--stream"),
    }
    rounds = []
    for _ in range(parser.parse_args().rounds):
        rounds.append({name: turn() for name, turn in turns.items()})
        print({name: round(value) for name, value in rounds[-1].items()}, flush=True)
    pairs = [(ours, other) for ours in ("strict", "--lag 1", "--stream") for other in ("sb3", "limit")]
    ratios = {f"{a} / {b}": spread([r[a] / r[b] for r in rounds]) for a, b in pairs}
    targets = {
        "--stream at least 85% of the limit": ratios["--stream / limit"]["median"] >= 0.85,
        "--stream at least 3x Stable-Baselines3": ratios["--stream / sb3"]["median"] >= 3,
        "strict at least 2x Stable-Baselines3": ratios["strict / sb3"]["median"] >= 2,
    }
    rates = {name: spread([r[name] for r in rounds], None) for name in turns}
    finish("uneven", {"steps_per_second": rates, "ratios": ratios}, targets)


if __name__ == "__main__":
    main()
