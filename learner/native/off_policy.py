"""DQN and SAC. Those in learner/algorithms/ are the reference that they are tested against."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import Discrete

from rollmq.learner.algorithms import Batch, Context, UsageError, replay_metrics
from rollmq.learner.algorithms.common.replay_buffer import Transitions
from rollmq.learner.algorithms.common.schedules import due_transitions
from rollmq.learner.algorithms.defaults import DQN, SAC
from rollmq.learner.native.agent import NativeAgent, Places, noise_key, tower_places
from rollmq.learner.native.descent import Descent, mean_metrics
from rollmq.learner.policies.specification import ACTOR_GAIN, LOG_STD_RANGE, is_bounded_box
from rollmq.native import _kernels
from rollmq.native.distribution import log, standard_normal
from rollmq.native.mlp import Place, layer_places, mlp_size
from rollmq.schemas.spaces.gymnasium_spaces import to_gym
from rollmq.schemas.spaces.layout import Arrays

TOWER = "policy.module.tower"
LOG_ALPHA = "helpers.temperature.0"
DRAWN_VALUES = 1 << 16  # minibatches are drawn together, up to so many features. That decides the bits


def prepare_dqn(agent: NativeAgent, settings: DQN) -> None:
    if not isinstance(space := to_gym(agent.layouts.spaces.action), Discrete):
        raise UsageError(f"DQN needs Discrete actions, and this env has {space}. Use SAC or PPO.")
    widths = agent.widths(agent.layouts.action.params_width)
    agent.lay_out(mlp_size(widths.tolist()), tower_places(TOWER, widths))
    agent.initialise_tower(TOWER, ACTOR_GAIN)
    agent.add_targets(tower_places("helpers.target.tower", widths), agent.weights)
    agent.tensors["policy.epsilon"] = np.ones((), np.float32)


def dqn(agent: NativeAgent, batch: Batch, settings: DQN, context: Context) -> dict[str, float]:
    model, steps = (agent.widths(agent.layouts.action.params_width), agent.relu), []
    with Descent(agent, context.progress) as descent:
        for numbers, drawn, columns in _transitions(agent, batch, context.rng):
            for number, next_mask, *data in zip(numbers, *_split(numbers, drawn.next_mask, *columns), strict=True):
                kernel = functools.partial(_kernels.q_learning, model, data, next_mask, agent.weights, agent.targets)
                steps.append(descent.step(kernel, settings.minibatch))
                if number % settings.target_every == 0:
                    agent.targets[:] = agent.weights
    agent.tensors["policy.epsilon"][...] = epsilon = settings.epsilon(context.progress)
    metrics = mean_metrics(steps, {"value_loss": 1, "mean_q": 0, "grad_norm": -1})
    return metrics | replay_metrics(agent) | {"epsilon": epsilon, "lr": descent.rate}


def prepare_sac(agent: NativeAgent, settings: SAC) -> None:
    if not is_bounded_box(action := agent.layouts.action):
        raise UsageError(
            "SAC needs continuous actions, a Box with finite bounds, and this env has "
            f"{to_gym(agent.layouts.spaces.action)}. Use PPO, or DQN for Discrete actions."
        )
    actor, critic = agent.widths(action.params_width), agent.critic_widths(more_inputs=len(_free_entries(agent)))
    critics_at = mlp_size(actor.tolist())
    alpha_at = critics_at + 2 * mlp_size(critic.tolist())
    critics = _twin_places("helpers.critics", critic, critics_at)
    agent.lay_out(alpha_at + _kernels.PAD, tower_places(TOWER, actor) | critics | {LOG_ALPHA: Place(alpha_at, (), ())})
    agent.initialise_tower(TOWER, ACTOR_GAIN)
    for index, inputs in enumerate(critic[:-1].tolist()):
        for tensor in (agent.tensors[f"helpers.critics.layers.{index}.{name}"] for name in "wb"):
            tensor[...] = (agent.rng.random(tensor.shape) * 2 - 1) / math.sqrt(inputs)
    agent.tensors[LOG_ALPHA][...] = log(np.array(settings.initial_alpha))
    agent.add_targets(_twin_places("helpers.targets", critic, 0), agent.weights[critics_at:alpha_at])
    agent.squash = True


def sac(agent: NativeAgent, batch: Batch, settings: SAC, context: Context) -> dict[str, float]:
    free, distribution = _free_entries(agent), agent.distribution
    middle, half = distribution.ranges[free].T
    model = (
        agent.widths(agent.layouts.action.params_width),
        agent.relu,
        distribution.entries[free, 1:].copy(),
        LOG_STD_RANGE,
    )
    critics = agent.weights[-_kernels.PAD - len(agent.targets) : -_kernels.PAD]
    steps = []
    with Descent(agent, context.progress) as descent:
        for numbers, _, (inputs, actions, *rest) in _transitions(agent, batch, context.rng):
            unit_actions = (actions.take(free, 1) - middle) / half
            all_noise = standard_normal(noise_key(context.rng), 2 * unit_actions.size)
            for noise, *data in zip(*_split(numbers, all_noise, inputs, unit_actions, *rest), strict=True):
                kernel = functools.partial(_kernels.soft_actor_critic, model, data, noise, agent.weights, agent.targets)
                steps.append(descent.step(kernel, settings.minibatch))
                _kernels.polyak(agent.targets, critics, settings.tau)
    metrics = mean_metrics(steps, {"value_loss": 1, "policy_loss": 0, "entropy": 2, "alpha": 3})
    return metrics | replay_metrics(agent) | {"lr": descent.rate}


def _transitions(
    agent: NativeAgent, batch: Batch, rng: np.random.Generator
) -> Iterator[tuple[range, Transitions, Arrays]]:
    """For several of the updates that are due: their numbers, their transitions, and the columns that kernels take."""
    inputs = agent.encoder()
    together = max(DRAWN_VALUES // (agent.settings.minibatch * agent.layouts.obs.feature_width), 1)
    for numbers, drawn in due_transitions(agent, batch, rng, together):
        actions = agent.distribution.from_leaves(drawn.action)
        yield numbers, drawn, [inputs(drawn.obs), actions, drawn.reward, drawn.discount, inputs(drawn.next_obs)]


def _split(numbers: range, *columns: np.ndarray) -> Arrays:
    """With a row for each update."""
    return [column.reshape(len(numbers), -1) for column in columns]


def _free_entries(agent: NativeAgent) -> np.ndarray:
    """Those of the action that are not locked."""
    return np.flatnonzero(agent.distribution.ranges[:, 1])


def _twin_places(name: str, widths: np.ndarray, start: int) -> Places:
    """Of two critics that lie one after the other, as the stacked tensors of the torch engine."""
    places, second = {}, mlp_size(widths.tolist())
    for index, (weight, bias) in enumerate(layer_places(widths.tolist(), start)):
        (outputs, inputs), row = weight.shape, weight.strides[1]
        places[f"{name}.layers.{index}.b"] = Place(bias.start, (2, 1, outputs), (second, row, 1))
        places[f"{name}.layers.{index}.w"] = Place(weight.start, (2, inputs, outputs), (second, row, 1))
    return places
