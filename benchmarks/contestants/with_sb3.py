"""Stable-Baselines3. Setups: inline or processes; for SAC, threadsN; for `solve`, one of `work.SOLVERS`."""

import time

import numpy as np
import stable_baselines3
import torch
import work
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor


class UntilSolved(BaseCallback):
    def _on_step(self):
        return not hasattr(self, "solved")

    def _on_rollout_end(self):
        if np.mean([episode["r"] for episode in self.model.ep_info_buffer] or 0) >= work.SOLVED:
            self.solved = time.time()
            work.report(self.solved)


class Native(VecEnv):
    """A Gymnasium vector env, with nothing added. It spends a step on a reset, as it does for the others."""

    def __init__(self, env):
        self.env, self.infos = env, [{}] * env.num_envs
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self):
        return self.env.reset()[0]

    def step_async(self, actions):
        self.result = self.env.step(actions)

    def step_wait(self):
        obs, reward, terminated, truncated, _ = self.result
        return obs, reward, terminated | truncated, self.infos

    def get_attr(self, name, indices=None):
        return [getattr(self.env, name)] * self.num_envs

    def close(self):
        self.env.close()

    set_attr = env_method = env_is_wrapped = None


def solve(library, options):
    slots, epochs, lr = work.SOLVERS[options.setup.split("-")[0]]
    settings = {"n_steps": 32, "batch_size": 32 * slots, "n_epochs": epochs, "learning_rate": lambda left: left * lr}
    envs = VecMonitor(DummyVecEnv([work.cheap] * slots))
    model = library.PPO("MlpPolicy", envs, gamma=0.98, gae_lambda=0.8, seed=options.seed, device="cpu", **settings)
    model.learn(work.SOLVE_STEPS, UntilSolved())


def ppo(library, options):
    makers = [options.make] * options.slots
    if options.workload == "native":
        envs = Native(work.native(options.slots))
    else:
        envs = DummyVecEnv(makers) if "inline" in options.setup else SubprocVecEnv(makers, start_method="fork")
    settings = {"n_steps": options.horizon, "batch_size": options.minibatch, "n_epochs": options.epochs}
    network = "CnnPolicy" if options.workload == "pixels" else "MlpPolicy"
    model = library.PPO(network, envs, device=options.device, **settings)
    _, callback = model._setup_learn(10**9)

    def iteration():
        model.collect_rollouts(model.env, callback, model.rollout_buffer, options.horizon)
        if options.job == "train":
            model.train()
        return options.batch

    work.report(work.rate(iteration, options.seconds))
    envs.close()


def sac(library, options):
    settings = {"batch_size": options.minibatch, "learning_rate": work.SAC_LR, "buffer_size": work.SAC_BUFFER}
    settings |= {"train_freq": options.horizon, "gradient_steps": options.batch, "learning_starts": work.SAC_WARMUP}
    envs, network = DummyVecEnv([options.make] * options.slots), {"net_arch": [options.width] * 2}
    model = library.SAC("MlpPolicy", envs, policy_kwargs=network, seed=options.seed, device="cpu", **settings)
    _, callback = model._setup_learn(10**9)

    def iteration():
        model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer, None, work.SAC_WARMUP)
        if model.num_timesteps > work.SAC_WARMUP:
            model.train(gradient_steps=options.batch, batch_size=options.minibatch)
        return options.batch

    while model.num_timesteps <= work.SAC_WARMUP:
        iteration()
    work.report(work.rate(iteration, options.seconds))


def run(library, options):
    """`library` is Stable-Baselines3, or SBX, which has the same interface."""
    torch.set_num_threads(work.number(options, "threads", work.CORES if options.workload == "pixels" else 1))
    (solve if options.job == "solve" else sac if options.workload in work.SAC else ppo)(library, options)


if __name__ == "__main__":
    run(stable_baselines3, work.arguments())
