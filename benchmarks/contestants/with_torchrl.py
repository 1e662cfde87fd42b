"""TorchRL's collectors, around Gymnasium's vector env, which is quicker than its own. Setups: inline, sync or async."""

import functools

import gymnasium
import loop
import torch
import work
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import collectors
from torchrl.envs import GymWrapper
from torchrl.modules import IndependentNormal, ProbabilisticActor


def wrapped(make, count):
    envs = gymnasium.vector.SyncVectorEnv([make] * count, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)
    return GymWrapper(envs, categorical_action_encoding=True)


def policy_for(env):
    shape, space = env.observation_space.shape, env.action_space
    if isinstance(space, gymnasium.spaces.Discrete):
        network, keys, kind = loop.actor(shape, int(space.n)), ["logits"], torch.distributions.Categorical
    else:
        network = loop.actor(shape, 2 * space.shape[0]).append(NormalParamExtractor())
        keys, kind = ["loc", "scale"], IndependentNormal
    module = TensorDictModule(network, ["observation"], keys)
    return ProbabilisticActor(module, keys, distribution_class=kind, return_log_prob=True)


if __name__ == "__main__":
    options = work.arguments()
    torch.set_num_threads(1)
    policy, processes = policy_for(options.make()), 1 if options.setup == "inline" else work.CORES
    make = functools.partial(wrapped, options.make, options.slots // processes)
    kind = {"inline": "Collector", "sync": "MultiSyncCollector", "async": "MultiAsyncCollector"}[options.setup]
    makers = [make] * processes if processes > 1 else make
    collector = getattr(collectors, kind)(makers, policy, frames_per_batch=options.batch, total_frames=-1)
    batches = iter(collector)
    work.report(work.rate(lambda: next(batches).numel(), options.seconds))
    collector.shutdown()
