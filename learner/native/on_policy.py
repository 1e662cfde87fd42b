"""PPO, A2C and IMPALA. Those in learner/algorithms/ are the reference that they are tested against."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rollmq.learner.algorithms import Batch, Context, excess_kl, shuffled_minibatches
from rollmq.learner.native.agent import NativeAgent, moments_of, tower_places
from rollmq.learner.native.descent import Descent, Veto, mean_metrics
from rollmq.learner.policies.specification import ACTOR_GAIN, CLIP, VARIANCE_FLOOR, actor_columns
from rollmq.learner.returns import running_returns
from rollmq.native import _kernels
from rollmq.native.distribution import exp
from rollmq.native.mlp import Place, forward, mlp_size, padded
from rollmq.native.network import NativeNetwork
from rollmq.schemas.batch import rows_of
from rollmq.schemas.rows import MASK, Rows
from rollmq.schemas.spaces.heads import GaussianHead

ACTOR, CRITIC = "policy.module.actor", "policy.module.critic"
MASKED_LOGIT = np.float32(-1e9)
_LOSSES = {"policy_loss": 0, "value_loss": 1, "entropy": 2}
_NORM = {"grad_norm": -1}
_APPROX_KL = 3
_LEAST_CLIP = 1e-30  # a schedule may end at 0, which to the kernel means no clipping


class Experience(NamedTuple):
    """The columns that the kernel takes."""

    features: np.ndarray
    actions: np.ndarray
    mask: np.ndarray | None
    logp: np.ndarray
    advantage: np.ndarray
    weight: np.ndarray
    target: np.ndarray

    @property
    def starts(self) -> range:
        """For `shuffled_minibatches`: each row is a sequence of its own."""
        return range(len(self.logp))


def prepare(agent: NativeAgent, settings: Any, moments: tuple[str, ...] = ("exp_avg", "exp_avg_sq")) -> None:
    action = agent.layouts.action
    columns = actor_columns(action)
    actor, critic = agent.widths(len(columns)), agent.critic_widths()
    critic_at = mlp_size(actor.tolist())
    stds_at = critic_at + mlp_size(critic.tolist())
    stds = {
        f"policy.module.log_std.{index}": Place(
            stds_at + int(columns.searchsorted(head.start)), (head.leaf.size,), (1,)
        )
        for index, head in enumerate(head for head in action.heads if isinstance(head, GaussianHead))
    }
    places = stds | tower_places(ACTOR, actor) | tower_places(CRITIC, critic, critic_at)
    agent.lay_out(stds_at + padded(len(columns)), places, moments)
    agent.initialise_tower(ACTOR, ACTOR_GAIN)
    agent.initialise_tower(CRITIC, 1.0)
    agent.scale_actions()


prepare_a2c = functools.partial(prepare, moments=("square_avg",))


def ppo(agent: NativeAgent, batch: Batch, settings: Any, context: Context) -> dict[str, float]:
    data, explained_variance = estimate_advantages(agent, batch, context.lagged)
    steps: list[list[float]] = []
    stopped_at = None

    def moved_too_far(measured: list[float]) -> bool:
        nonlocal stopped_at
        stopped_at = excess_kl(agent, measured[_APPROX_KL])
        return stopped_at is not None

    with Descent(agent, context.progress) as descent:
        step = _Steps(agent, descent, data, clip=max(descent.scheduled.get("clip", settings.clip), _LEAST_CLIP))
        for _ in range(settings.epochs):
            minibatches = shuffled_minibatches(agent, data, settings.minibatch, context.rng)
            for minibatch in minibatches:
                measured = step(minibatch, unless=moved_too_far if settings.target_kl and steps else None)
                if stopped_at:
                    break
                steps.append(measured)
            if stopped_at:
                break
    metrics = mean_metrics(steps[-len(minibatches) :], _LOSSES | {"approx_kl": _APPROX_KL, "clip_fraction": 4} | _NORM)
    if settings.target_kl:
        metrics |= {"approx_kl": stopped_at or metrics["approx_kl"], "epochs": len(steps) / len(minibatches)}
    return metrics | {"explained_variance": explained_variance, "lr": descent.rate} | descent.scheduled


def a2c(agent: NativeAgent, batch: Batch, settings: Any, context: Context) -> dict[str, float]:
    data, explained_variance = estimate_advantages(agent, batch, context.lagged)
    with Descent(agent, context.progress) as descent:
        only_step = _Steps(agent, descent, data)(np.arange(len(batch)))
    metrics = mean_metrics([only_step], _LOSSES | _NORM)
    return metrics | {"explained_variance": explained_variance, "lr": descent.rate} | descent.scheduled


def impala(agent: NativeAgent, batch: Batch, settings: Any, context: Context) -> dict[str, float]:
    data, explained_variance = estimate_advantages(agent, batch, lagged=True)
    if (count := len(batch)) > 1:  # over the whole batch, and not in each minibatch
        mean, variance = moments_of(data.advantage)
        data.advantage[:] = (data.advantage.astype(np.float64) - mean) / (
            math.sqrt(variance * count / (count - 1)) + 1e-8
        )
    with Descent(agent, context.progress) as descent:
        step = _Steps(agent, descent, data, standardise=False)
        steps = [*map(step, shuffled_minibatches(agent, data, settings.minibatch, context.rng))]
    return mean_metrics(steps, _LOSSES | _NORM) | {
        "importance_weight": moments_of(data.weight)[0].item(),
        "explained_variance": explained_variance,
        "lr": descent.rate,
        **descent.scheduled,
    }


def estimate_advantages(agent: NativeAgent, batch: Batch, lagged: bool) -> tuple[Experience, float]:
    """By GAE, or if the batch is `lagged` by V-trace. It also returns the critic's explained variance."""
    rows, settings, encode = rows_of(batch), agent.settings, agent.encoder()
    inputs, actions = encode(rows.obs), agent.distribution.from_leaves(rows.action)
    widths = agent.critic_widths()
    critic_at = agent.places[next(name for name in agent.places if CRITIC in name)].start
    critic = functools.partial(forward, widths, agent.relu, agent.weights[critic_at:][: mlp_size(widths.tolist())])
    value = critic(inputs).ravel()
    next_value = np.append(value[1:], value[:1])
    next_value[rows.next_at] = critic(encode(rows.next_obs)).ravel()

    mask, logp, weight = rows.columns.get(MASK), rows.columns["logp"], np.ones(len(rows), np.float32)
    if lagged:
        params = NativeNetwork(agent.policy).from_features(np.ascontiguousarray(inputs[:, : agent.actor_inputs]))
        logp = agent.distribution.logp(params if mask is None else np.where(mask, params, MASKED_LOGIT), actions)
        weight = exp(np.minimum(logp - rows.columns["logp"], 0))
    reward = _scaled_rewards(agent, rows) if settings.normalise_reward else rows.columns["reward"]
    target, advantage = np.empty_like(value), np.empty_like(value)
    trajectories = reward, value, next_value, weight, rows.columns["terminated"], rows.last_of_trajectory
    _kernels.vtrace(trajectories, settings.gamma, settings.gae_lambda, target, advantage)

    unexplained, total = moments_of(np.column_stack([target - value, target]))[1].tolist()
    explained_variance = 1 - unexplained / total if total > 0 else math.nan
    return Experience(inputs, actions, mask, logp, advantage, weight, target), explained_variance


def _scaled_rewards(agent: NativeAgent, rows: Rows) -> np.ndarray:
    agent.update_moments("return_moments", running_returns(rows, agent.settings.gamma, agent.discounted_returns))
    spread = math.sqrt(agent.tensors["return_moments.variance"].item() + VARIANCE_FLOOR)
    return (rows.columns["reward"].astype(np.float64) / spread).clip(-CLIP, CLIP).astype(np.float32)


class _Steps:
    """Calling it with the rows of a minibatch makes one step. With a `clip` of 0 the loss is the policy gradient's."""

    def __init__(
        self, agent: NativeAgent, descent: Descent, data: Experience, clip: float = 0.0, standardise: bool = True
    ) -> None:
        entries, columns = agent.distribution.entries, actor_columns(agent.layouts.action)
        gaussians = entries[entries[:, 0] == _kernels.GAUSSIAN]
        scale = agent.tensors.get(
            "policy.module.env_units", np.array([[1], [0]]).repeat(agent.layouts.action.params_width, 1)
        )
        units = np.zeros((4, len(columns)), np.float32)
        units[:, columns.searchsorted(gaussians[:, 1])] = np.vstack(
            [scale[:, gaussians[:, 1]], scale[:, gaussians[:, 2]]]
        )
        model = agent.widths(len(columns)), agent.relu, entries[:, 0].copy(), units
        loss = clip, agent.settings.vf_coef, descent.scheduled.get("ent_coef", agent.settings.ent_coef), standardise
        self._descent, self._arguments = descent, (model, data, loss, agent.weights)

    def __call__(self, rows: np.ndarray, unless: Veto | None = None) -> list[float]:
        return self._descent.step(functools.partial(_kernels.actor_critic, *self._arguments, rows), len(rows), unless)
