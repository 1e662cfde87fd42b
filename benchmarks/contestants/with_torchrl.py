"""TorchRL's collectors, around Gymnasium's vector env, which is quicker than its own. Setups: inline, sync or async."""

import functools

import gymnasium
import loop
import torch
import work
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import collectors
from torchrl.envs import GymWrapper
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE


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


def ppo(policy, collector):
    critic = ValueOperator(loop.actor((4,), 1), ["observation"])
    losses, advantages = ClipPPOLoss(policy, critic), GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    optimiser = torch.optim.Adam(losses.parameters(), 3e-4, fused=True)

    def learn(batch):
        with torch.no_grad():
            rows = advantages(batch).reshape(-1)
        rows = rows.select(*losses.in_keys, strict=False)
        for _ in range(work.EPOCHS):
            for indices in torch.randperm(len(rows)).chunk(work.MINIBATCHES):
                parts = losses(rows[indices])
                optimiser.zero_grad()
                (parts["loss_objective"] + parts["loss_critic"] + parts["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(losses.parameters(), 0.5)
                optimiser.step()
        collector.update_policy_weights_()
        return batch

    return learn


if __name__ == "__main__":
    options = work.arguments()
    torch.set_num_threads(1)
    policy, processes = (
        policy_for(options.make()),
        1 if options.setup == "inline" else work.CORES,
    )
    make = functools.partial(wrapped, options.make, options.slots // processes)
    kind = {"inline": "Collector", "sync": "MultiSyncCollector", "async": "MultiAsyncCollector"}[options.setup]
    makers = [make] * processes if processes > 1 else make
    collector = getattr(collectors, kind)(makers, policy, frames_per_batch=options.batch, total_frames=-1)
    batches = iter(collector)
    learn = ppo(policy, collector) if options.job == "train" else lambda batch: batch
    work.report(work.rate(lambda: learn(next(batches)).numel(), options.seconds))
    collector.shutdown()
