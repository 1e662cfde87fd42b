"""PPO in JAX, on rollmq's workers. The actor reaches them as a list of arrays, and nothing imports torch.

It needs `pip install jax`.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import rollmq

ENV, ENVS, HORIZON, ITERATIONS = "CartPole-v1", 16, 128, 8 if "--quick" in sys.argv else 60
GAMMA, LAMBDA, CLIP, RATE, EPOCHS, MINIBATCHES = 0.99, 0.95, 0.2, 1e-3, 8, 8


def new_mlp(rng, widths, last_gain):
    """[W1, b1, W2, b2, ...], which is the form that `publish` takes."""
    arrays, gains = [], [1.0] * (len(widths) - 2) + [last_gain]
    for (inputs, outputs), gain in zip(itertools.pairwise(widths), gains, strict=True):
        arrays += [rng.normal(0, gain / inputs**0.5, (inputs, outputs)), np.zeros(outputs)]
    return [array.astype(np.float32) for array in arrays]


def forward(arrays, x):
    for matrix, bias in zip(arrays[:-2:2], arrays[1:-2:2], strict=True):
        x = jnp.tanh(x @ matrix + bias)
    return x @ arrays[-2] + arrays[-1]


@jax.jit
def with_advantages(critic, rows):
    """GAE. Rows are ordered by env and then by time, and `next_obs` is the final observation at an episode's end."""
    value, next_value = (forward(critic, rows[name])[:, 0] for name in ("obs", "next_obs"))
    error = (1 - GAMMA) * rows["reward"] + GAMMA * next_value * ~rows["terminated"] - value  # values stay near 1
    goes_on = ~(rows["terminated"] | rows["truncated"])

    def step_back(later, now):
        advantage = now[0] + GAMMA * LAMBDA * now[1] * later
        return advantage, advantage

    by_time = error.reshape(ENVS, HORIZON).T, goes_on.reshape(ENVS, HORIZON).T
    advantage = jax.lax.scan(step_back, jnp.zeros(ENVS), by_time, reverse=True)[1].T.ravel()
    return rows | {"target": value + advantage, "advantage": (advantage - advantage.mean()) / (advantage.std() + 1e-8)}


def loss(weights, rows):
    logits = jax.nn.log_softmax(forward(weights["actor"], rows["obs"]))
    ratio = jnp.exp(logits[jnp.arange(len(logits)), rows["action"]] - rows["logp"])
    gain = jnp.minimum(ratio * rows["advantage"], ratio.clip(1 - CLIP, 1 + CLIP) * rows["advantage"])
    return ((forward(weights["critic"], rows["obs"])[:, 0] - rows["target"]) ** 2 - gain).mean()


@jax.jit
def adam_step(weights, moments, count, rate, rows):
    gradient = jax.grad(loss)(weights, rows)
    mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, moments[0], gradient)
    square = jax.tree.map(lambda old, new: 0.999 * old + 0.001 * new**2, moments[1], gradient)
    rate *= jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    return jax.tree.map(lambda w, m, s: w - rate * m / (jnp.sqrt(s) + 1e-8), weights, mean, square), (mean, square)


with rollmq.Sampler(ENV, envs=ENVS, workers=1, seed=0) as sampler:
    widths, rng = (*sampler.observation_space.shape, 64, 64), np.random.default_rng(0)
    weights = {
        "actor": new_mlp(rng, (*widths, int(sampler.action_space.n)), 0.01),
        "critic": new_mlp(rng, (*widths, 1), 1.0),
    }
    moments, counts = (jax.tree.map(np.zeros_like, weights),) * 2, itertools.count(1)
    for iteration in range(ITERATIONS):
        sampler.publish(rollmq.Weights(weights["actor"], layout="in_out", activation="tanh"))
        batch = sampler.collect(steps=ENVS * HORIZON)
        rows = {
            name: batch[name] for name in ("obs", "action", "logp", "reward", "next_obs", "terminated", "truncated")
        }
        rows, rate = jax.device_get(with_advantages(weights["critic"], rows)), RATE * (1 - iteration / ITERATIONS)
        for _ in range(EPOCHS):
            for indices in rng.permutation(len(batch)).reshape(MINIBATCHES, -1):
                minibatch = {name: column[indices] for name, column in rows.items()}
                weights, moments = adam_step(weights, moments, next(counts), rate, minibatch)
        if iteration % 10 == 0 and (ended := batch["terminated"] | batch["truncated"]).any():
            print(f"{(iteration + 1) * len(batch)} steps: episodes last {batch['t'][ended].mean() + 1:.0f} steps")

print("Return:", rollmq.evaluate(weights["actor"], ENV, workers=1).mean_return)
