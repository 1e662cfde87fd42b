"""PPO in one file, in the manner of CleanRL. Its only use of rollmq is the line that makes the vector env."""

import argparse

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import rollmq

ENVS, HORIZON, EPOCHS, MINIBATCH = 8, 32, 10, 256
LR, GAMMA, GAE_LAMBDA, CLIP, VALUE_WEIGHT, MAX_GRAD_NORM = 1e-3, 0.98, 0.8, 0.2, 0.5, 0.5


def mlp(inputs, outputs, last_gain):
    linears = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for linear, gain in zip(linears, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(linear.weight, gain)
        nn.init.zeros_(linear.bias)
    return nn.Sequential(linears[0], nn.Tanh(), linears[1], nn.Tanh(), linears[2])


@torch.no_grad()
def collect(envs, obs, actor, critic):
    """Returns a batch with its advantages, and the observations from which the next one starts."""
    steps = []
    for _ in range(HORIZON):
        seen = torch.as_tensor(obs)
        distribution = Categorical(logits=actor(seen))
        action = distribution.sample()
        obs, reward, terminated, truncated, info = envs.step(action.numpy())
        ended, reached = terminated | truncated, obs.copy()
        for env in np.flatnonzero(ended):  # `obs` already belongs to the next episode there
            reached[env] = info["final_obs"][env]
        future = critic(torch.as_tensor(reached))[:, 0] * torch.as_tensor(~terminated)
        value = critic(seen)[:, 0]
        surprise = torch.as_tensor(reward, dtype=torch.float32) + GAMMA * future - value
        steps.append((seen, action, distribution.log_prob(action), value, surprise, torch.as_tensor(ended)))

    seen, action, logp, value, surprise, ended = map(torch.stack, zip(*steps, strict=True))
    advantage = surprise.clone()
    for t in reversed(range(HORIZON - 1)):
        advantage[t] += GAMMA * GAE_LAMBDA * advantage[t + 1] * ~ended[t]
    return [column.flatten(0, 1) for column in (seen, action, logp, advantage, advantage + value)], obs


def update(batch, actor, critic, optimiser):
    """Returns the approximate KL divergence on the last minibatch."""
    for _ in range(EPOCHS):
        for rows in torch.randperm(ENVS * HORIZON).split(MINIBATCH):
            obs, action, old_logp, advantage, target = (column[rows] for column in batch)
            ratio = (Categorical(logits=actor(obs)).log_prob(action) - old_logp).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
            value_loss = (critic(obs)[:, 0] - target).square().mean()
            optimiser.zero_grad()
            (VALUE_WEIGHT * value_loss - gain).backward()
            nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], MAX_GRAD_NORM)
            optimiser.step()
    return (ratio - 1 - ratio.log()).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="Train only briefly.")
    options = parser.parse_args()
    iterations = 8 if options.quick else 300
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)

    with rollmq.VectorEnv("CartPole-v1", envs=ENVS, workers=options.workers, autoreset_mode="SameStep") as remote:
        envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(remote, buffer_length=20)
        width = envs.single_observation_space.shape[0]
        actor, critic = mlp(width, envs.single_action_space.n, 0.01), mlp(width, 1, 1.0)
        optimiser = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LR, eps=1e-5)
        obs, _ = envs.reset(seed=options.seed)
        for done in range(1, iterations + 1):
            optimiser.param_groups[0]["lr"] = LR * (1 - (done - 1) / iterations)
            batch, obs = collect(envs, obs, actor, critic)
            kl = update(batch, actor, critic, optimiser)
            if done % 25 == 0 or done == iterations:
                print(f"{done * ENVS * HORIZON} steps: mean return {np.mean(envs.return_queue):.1f}, KL {kl:.4f}")


if __name__ == "__main__":
    main()
