"""Stable-Baselines3. Setups: inline or processes; for `solve`, RL Zoo's settings (zoo) or rollmq's (same)."""

import time

import numpy as np
import torch
import work
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize


class UntilSolved(BaseCallback):
    def _on_step(self):
        return not hasattr(self, "solved")

    def _on_rollout_end(self):
        if np.mean([episode["r"] for episode in self.model.ep_info_buffer] or 0) >= work.SOLVED:
            self.solved = time.time()
            work.report(self.solved)


def solve(options):
    if options.setup == "zoo":
        envs, settings = VecMonitor(DummyVecEnv([work.cheap] * 8)), {"n_steps": 32, "batch_size": 256, "n_epochs": 20}
        settings |= {"gae_lambda": 0.8, "learning_rate": lambda x: x * 1e-3, "clip_range": lambda x: x * 0.2}
    else:
        envs = VecNormalize(VecMonitor(DummyVecEnv([work.cheap] * 16)), gamma=0.98)
        settings = {"n_steps": 64, "batch_size": 512, "gae_lambda": 0.9, "learning_rate": lambda x: x * 3e-3}
    PPO("MlpPolicy", envs, gamma=0.98, seed=options.seed, device="cpu", **settings).learn(200_000, UntilSolved())


def race(options):
    makers = [options.make] * options.slots
    envs = DummyVecEnv(makers) if options.setup == "inline" else SubprocVecEnv(makers, start_method="fork")
    settings = {"n_steps": work.HORIZON, "batch_size": options.batch // work.MINIBATCHES, "n_epochs": work.EPOCHS}
    model = PPO("CnnPolicy" if options.workload == "pixels" else "MlpPolicy", envs, device="cpu", **settings)
    _, callback = model._setup_learn(10**9)

    def iteration():
        model.collect_rollouts(model.env, callback, model.rollout_buffer, work.HORIZON)
        if options.job == "train":
            model.train()
        return options.batch

    work.report(work.rate(iteration, options.seconds))
    envs.close()


options = work.arguments()
torch.set_num_threads(work.CORES if options.workload == "pixels" else 1)
(solve if options.job == "solve" else race)(options)
