"""RLlib. Setups: inline, or runners for one env runner on each core; for `solve`, one of `work.SOLVERS`."""

import os
import time

import gymnasium
import numpy as np
import ray
import work
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.registry import register_env


def channels_last(env):
    """Its CNN takes floats in this order."""
    space = gymnasium.spaces.Box(0, 1, (84, 84, 4))
    return gymnasium.wrappers.TransformObservation(env, lambda x: x.transpose(1, 2, 0) * np.float32(1 / 255), space)


options = work.arguments()
runners, pixels = work.CORES if options.setup == "runners" else 0, options.workload == "pixels"
os.environ["PYTHONPATH"] = os.path.dirname(work.__file__)
ray.init("local", num_cpus=work.CORES + 2, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
register_env("work", lambda _: channels_last(work.pixels()) if pixels else options.make())
nature = {"conv_filters": [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]], "head_fcnet_hiddens": [512]}
network = nature | {"vf_share_layers": True} if pixels else {"fcnet_hiddens": [64, 64]}
config = (
    PPOConfig()
    .environment("CartPole-v1" if options.workload == "native" else "work")
    .rl_module(model_config=DefaultModelConfig(**network))
)
config.env_runners(
    num_env_runners=runners,
    num_envs_per_env_runner=options.slots // max(runners, 1),
    rollout_fragment_length=work.HORIZON,
    gym_env_vectorize_mode={"uneven": "async", "native": "vector_entry_point"}.get(options.workload, "sync"),
)
config.training(
    train_batch_size_per_learner=options.batch, minibatch_size=options.batch // work.MINIBATCHES, num_epochs=work.EPOCHS
)
if options.job == "solve":
    slots, epochs, lr = work.SOLVERS[options.setup]
    config.env_runners(num_envs_per_env_runner=slots, rollout_fragment_length=32).debugging(seed=options.seed)
    config.training(train_batch_size_per_learner=32 * slots, minibatch_size=32 * slots, num_epochs=epochs)
    config.training(lr=[[0, lr], [work.SOLVE_STEPS, 0]], gamma=0.98, lambda_=0.8, clip_param=0.2, grad_clip=0.5)
    config.training(use_kl_loss=False, vf_clip_param=float("inf"), vf_loss_coeff=0.5)
algorithm = config.build_algo()


def solve():
    for _ in range(work.SOLVE_STEPS // (32 * slots)):
        if algorithm.train()["env_runners"].get("episode_return_mean", 0) >= work.SOLVED:
            return work.report(time.time())


def iteration():
    if options.job == "train":
        algorithm.train()
        return options.batch
    parts = algorithm.env_runner_group.foreach_env_runner(lambda one: one.sample(), local_env_runner=not runners)
    return sum(len(episode) for part in parts for episode in part)


solve() if options.job == "solve" else work.report(work.rate(iteration, options.seconds))
algorithm.stop()
ray.shutdown()
