"""A whole PPO of your own in one file, fed by a DataLoader while the envs sample one batch ahead."""

import itertools
import sys

import torch
from torch import nn

import rollmq

ENVS, HORIZON, GAMMA, LAMBDA, CLIP = 16, 64, 0.98, 0.9, 0.2


class ActorCritic(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, actions))
        self.critic = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.actor(obs), self.critic(obs).squeeze(1)


@torch.no_grad()
def advantages(model: ActorCritic, data: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows come sorted by slot and time, and each slot has HORIZON of them."""
    value, next_value = model(data["obs"])[1], model(data["next_obs"])[1]
    errors = (data["reward"] / 10 + GAMMA * next_value * ~data["terminated"] - value).view(ENVS, HORIZON)
    same_episode = data["episode"].view(ENVS, HORIZON).diff() == 0
    for t in reversed(range(HORIZON - 1)):
        errors[:, t] += GAMMA * LAMBDA * same_episode[:, t] * errors[:, t + 1]
    return errors.flatten(), errors.flatten() + value


def main(iterations: int) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with rollmq.Sampler("CartPole-v1", envs=ENVS, horizon=HORIZON, lag=1) as sampler:
        model = ActorCritic(sampler.observation_space.shape[0], int(sampler.action_space.n))
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        sampler.publish(model)
        for data in itertools.islice(torch.utils.data.DataLoader(sampler, batch_size=None), iterations):
            advantage, target = advantages(model, data)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            for rows in itertools.chain(*(torch.randperm(len(target)).split(256) for _ in range(6))):
                logits, value = model(data["obs"][rows])
                logp = torch.distributions.Categorical(logits=logits).log_prob(data["action"][rows])
                ratio = (logp - data["logp"][rows]).exp()  # against the weights that really chose the action
                gain = torch.minimum(ratio * advantage[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantage[rows])
                optimiser.zero_grad()
                (0.5 * (value - target[rows]).square() - gain).mean().backward()
                optimiser.step()
            sampler.publish(model)
    with rollmq.Sampler("CartPole-v1", envs=10) as sampler:
        sampler.publish(model)
        print("Return:", sampler.collect(episodes=10, deterministic=True)["reward"].sum() / 10)


if __name__ == "__main__":
    main(2 if "--quick" in sys.argv else 100)
