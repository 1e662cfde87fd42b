"""The workloads, and the clock. Each script beside this one runs one contestant once, in that contestant's venv."""

import argparse
import random
import re
import time

import gymnasium

HORIZON, EPOCHS, MINIBATCHES, CORES = 64, 4, 4, 2
SLOTS = {"cheap": 64, "physics": 64, "pixels": 16, "uneven": 16, "native": 2048, "paper": 16, "sac64": 16, "sac256": 16}
PAPER = 128, 10, 64  # the horizon, epochs and minibatch of PPO as published
SAC = {"sac64": (64, 128), "sac256": (256, 256)}  # the width of both hidden layers, and the minibatch
SAC_HORIZON, SAC_WARMUP, SAC_BUFFER, SAC_LR = 16, 1024, 100_000, 1e-3
SOLVED = 475  # the mean return of the last 100 episodes of training
SOLVE_STEPS = 150_000
SOLVERS = {"zoo": (8, 20, 1e-3), "light": (16, 8, 3e-3)}  # slots, epochs and a falling rate; the rest is RL Zoo's


class Uneven(gymnasium.Wrapper):
    """CartPole behind a wait that is lognormal, with a mean of 10 ms and a sigma of 1."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.waits = random.Random()

    def step(self, action):
        time.sleep(self.waits.lognormvariate(-0.5, 1) / 100)
        return super().step(action)


def cheap():
    return gymnasium.make("CartPole-v1")


def physics():
    # Peers that need Gymnasium 0.29 have only v4, which steps the same model.
    return gymnasium.make("HalfCheetah-v5" if "HalfCheetah-v5" in gymnasium.registry else "HalfCheetah-v4")


def pixels():
    wrappers = gymnasium.wrappers
    env = wrappers.AtariPreprocessing(gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1))
    return (getattr(wrappers, "FrameStackObservation", None) or wrappers.FrameStack)(env, 4)


def native(num_envs):
    return gymnasium.make_vec("CartPole-v1", num_envs)


def pooled(num_envs, workload, threads=1, slot=0):
    import envpool

    name = {"physics": "HalfCheetah-v5", "pixels": "Pong-v5"}.get(workload, "CartPole-v1")
    return envpool.make(name, "gymnasium", num_envs=num_envs, num_threads=threads, seed=slot)


def pendulum():
    """With actions in [-1, 1], which is the only range that rl-tools takes."""
    space = gymnasium.spaces.Box(-1, 1, (1,))
    return gymnasium.wrappers.TransformAction(gymnasium.make("Pendulum-v1"), lambda action: 2 * action, space)


uneven, paper, sac64, sac256 = Uneven, physics, pendulum, pendulum


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=SLOTS)
    parser.add_argument("job", choices=("sample", "train", "solve"))
    parser.add_argument("setup")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slots", type=int, help="in place of the workload's")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    options.slots, options.make = options.slots or SLOTS[options.workload], globals()[options.workload]
    options.horizon, options.epochs, options.minibatch = HORIZON, EPOCHS, options.slots * HORIZON // MINIBATCHES
    if options.workload == "paper":
        options.horizon, options.epochs, options.minibatch = PAPER
    elif options.workload in SAC:
        options.horizon, (options.width, options.minibatch) = SAC_HORIZON, SAC[options.workload]
    options.batch = options.slots * options.horizon
    return options


def number(options, word, default=None):
    """The number after a word of the setup: in lag1-threads2, that of `threads` is 2."""
    found = re.search(rf"{word}(\d+)", options.setup)
    return int(found[1]) if found else default


def rate(iteration, seconds):
    """`iteration` returns its env steps. The first is not timed."""
    iteration()
    started, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        steps += iteration()
    return steps / elapsed


def report(figure):
    """Steps per second; or, for `solve`, the time of day at which it was solved."""
    print(f"\nresult {figure}", flush=True)
