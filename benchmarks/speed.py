"""rollmq beside Stable-Baselines3 and the bare envs, on the workload "cheap". Needs the extra "bench".

The contestants take short turns, round after round, and each ratio is taken within a round: a shared machine's
speed drifts by more than the differences that matter.
"""

import argparse
import functools
import multiprocessing
import os
import subprocess
import tempfile
import time

import gymnasium
import psutil
from common import (
    CHEAP,
    ENV,
    EPOCHS,
    HORIZON,
    MINIBATCH,
    PPO,
    SLOTS,
    WORKERS,
    children,
    command,
    finish,
    last_json,
    spread,
)

BATCH = SLOTS * HORIZON


def rate(iteration, seconds):
    for _ in range(3):  # under a lag, the first batches of a turn were sampled during the pause before it
        iteration()
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        iteration()
        count += 1
    return count * BATCH / elapsed


def bare_share(seconds):
    """One core's share of the limit: the envs alone, with ready-made actions."""
    envs = [gymnasium.make(ENV) for _ in range(SLOTS // WORKERS)]
    turns = [[env.action_space.sample() for env in envs] for _ in range(HORIZON * WORKERS)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def iteration():
        for actions in turns:
            for env, action in zip(envs, actions, strict=False):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()

    return rate(iteration, seconds)


def stable_baselines3():
    """Its quickest set-up for this env: all envs in its own process, and one torch thread."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(1)

    def contestant(train):
        envs = DummyVecEnv([functools.partial(gymnasium.make, ENV)] * SLOTS)
        model = PPO("MlpPolicy", envs, n_steps=HORIZON, batch_size=MINIBATCH, n_epochs=EPOCHS, device="cpu")
        _, callback = model._setup_learn(10**9)

        def iteration():
            model.collect_rollouts(envs, callback, model.rollout_buffer, HORIZON)
            if train:
                model.train()

        return iteration

    return contestant(False), contestant(True)


def seconds_for_help():
    started = time.perf_counter()
    subprocess.run(command("--help"), stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def main():
    import rollmq

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each turn")
    options = parser.parse_args()
    seconds, (their_sampling, their_training) = options.seconds, stable_baselines3()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        # An untrained policy, whose short episodes cost as many resets as the other contestants'.
        last_json(
            command("train", ENV, *CHEAP, *PPO, "--steps", 1, "--set", "lr=0", "--out", f"{folder}/policy", "--json")
        )
        sample = command("sample", ENV, *CHEAP, "--policy", f"{folder}/policy", "--steps", int(seconds * 2e5), "--json")
        settings = {"envs": SLOTS, "horizon": HORIZON, "set": {"epochs": EPOCHS, "minibatch": MINIBATCH}}
        strict, lagging = (
            rollmq.iterate(ENV, workers=WORKERS, steps=10**9, lag=lag, out=f"{folder}/{lag}", **settings)
            for lag in (0, 1)
        )
        turns = {
            "sb3 sampling": lambda: rate(their_sampling, seconds),
            "rollmq sample": lambda: last_json(sample)["steps_per_second"],
            "limit": lambda: sum(pool.map(bare_share, [seconds] * WORKERS, chunksize=1)),
            "Sampler.collect": lambda: rate(lambda: sampler.collect(BATCH), seconds),
            "rollmq train": lambda: rate(lambda: next(strict), seconds),
            "sb3 training": lambda: rate(their_training, seconds),
            "rollmq train --lag 1": lambda: rate(lambda: next(lagging), seconds),
        }
        with rollmq.Sampler(ENV, envs=SLOTS, workers=WORKERS) as sampler:
            sampler.publish(rollmq.load(f"{folder}/policy"))
            rounds = []
            for _ in range(options.rounds):
                rounds.append({name: turn() for name, turn in turns.items()})
                print({name: round(value) for name, value in rounds[-1].items()}, flush=True)
            megabytes = (
                max(psutil.Process(w.pid).memory_info().rss for w in children(os.getpid(), "rollmq.workers")) / 1e6
            )
        strict.close()
        lagging.close()
    pairs = [(ours, other) for ours in ("rollmq sample", "Sampler.collect") for other in ("sb3 sampling", "limit")]
    pairs += [(ours, "sb3 training") for ours in ("rollmq train", "rollmq train --lag 1")]
    ratios = {f"{a} / {b}": spread([r[a] / r[b] for r in rounds]) for a, b in pairs}
    help_seconds = spread([seconds_for_help() for _ in range(9)])
    figures = {"steps_per_second": {name: spread([r[name] for r in rounds], None) for name in turns}, "ratios": ratios}
    targets = {
        "sampling at least 2x Stable-Baselines3": ratios["rollmq sample / sb3 sampling"]["median"] >= 2,
        "sampling at least 60% of the limit": ratios["rollmq sample / limit"]["median"] >= 0.6,
        "training at least 1.3x Stable-Baselines3": ratios["rollmq train / sb3 training"]["median"] >= 1.3,
        "--lag 1 at least 1.8x Stable-Baselines3": ratios["rollmq train --lag 1 / sb3 training"]["median"] >= 1.8,
        "a worker under 150 MB": megabytes < 150,
        "--help under 0.5 s": help_seconds["median"] < 0.5,
    }
    finish("speed", figures | {"worker_megabytes": round(megabytes), "help_seconds": help_seconds}, targets)


if __name__ == "__main__":
    main()
