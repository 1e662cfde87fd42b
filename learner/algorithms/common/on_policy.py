"""The steps that on-policy algorithms share: advantages, minibatches, and evaluating the policy on them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollmq.learner.algorithms.common.agent import Agent
from rollmq.learner.policies.distribution import Distribution
from rollmq.learner.policies.interface import Output, call
from rollmq.learner.policies.networks import forward_fused
from rollmq.learner.policies.specification import CLIP, VARIANCE_FLOOR
from rollmq.learner.returns import running_returns, vtrace
from rollmq.schemas.batch import Batch, rows_of
from rollmq.schemas.errors import UsageError
from rollmq.schemas.rows import MASK, Rows

PASS_BYTES = 8 << 20  # of observations in one pass without gradients


@dataclass(frozen=True)
class PolicyInputs:
    """What the network needs to say how likely each row's action was."""

    obs: list[Tensor]  # normalised
    action: list[Tensor]
    mask: Tensor | None
    state: Tensor | None


@dataclass(frozen=True)
class Experience:
    """A batch, made ready for an update. The tensors have one number for each row."""

    logp: Tensor  # under the weights from which this update starts
    weight: Tensor  # how far each row counts, given that older weights may have chosen its action
    value: Tensor  # the critic's, under those same weights
    advantage: Tensor
    target: Tensor  # for the critic
    explained_variance: float
    inputs: PolicyInputs
    starts: np.ndarray  # of the sequences that a minibatch takes whole: single rows, unless the policy is recurrent
    lengths: np.ndarray


class Evaluation(NamedTuple):
    """The policy's view of a minibatch, with gradients."""

    rows: Tensor  # the indices of its rows in the experience
    logp: Tensor
    entropy: Tensor  # the mean
    value: Tensor


def policy_inputs(agent: Agent, rows: Rows) -> PolicyInputs:
    mask, state = (agent.to_tensor(rows.columns[name]) if name in rows.columns else None for name in (MASK, "state"))
    return PolicyInputs(agent.normalised(rows.obs), [agent.to_tensor(leaf) for leaf in rows.action], mask, state)


def estimate_advantages(agent: Agent, batch: Batch, lagged: bool = False) -> Experience:
    """By GAE. If the batch is `lagged`, by V-trace, which corrects for the older weights that chose its actions."""
    rows, settings, action_layout = rows_of(batch), agent.settings, agent.layouts.action
    inputs = policy_inputs(agent, rows)
    agent.check_fusing()
    params, value, state = _forward_without_gradients(agent, inputs.obs, inputs.state)
    next_value = np.roll(value, -1)
    last_state = None if state is None else state[rows.next_at]
    next_value[rows.next_at] = _forward_without_gradients(agent, agent.normalised(rows.next_obs), last_state).value

    logp, weight = rows.columns["logp"], np.ones(len(rows))
    if lagged:
        distribution = Distribution(action_layout, params, inputs.mask)
        logp = distribution.log_prob(action_layout.nest(inputs.action)).cpu().numpy()
        weight = np.exp(np.minimum(logp - rows.columns["logp"], 0.0))
    target, advantage = vtrace(
        _scaled_rewards(agent, rows) if settings.normalise_reward else rows.columns["reward"],
        value,
        next_value,
        rows.columns["terminated"],
        rows.last_of_trajectory,
        weight=weight,
        gamma=settings.gamma,
        lam=settings.gae_lambda,
    )
    starts = np.arange(len(rows)) if inputs.state is None else _sequence_starts(rows, settings.bptt)
    return Experience(
        logp=agent.to_tensor(logp.astype(np.float32)),
        weight=agent.to_tensor(weight.astype(np.float32)),
        value=agent.to_tensor(value),
        advantage=agent.to_tensor(advantage.astype(np.float32)),
        target=agent.to_tensor(target.astype(np.float32)),
        explained_variance=float(1 - (target - value).var() / target.var()) if target.var() > 0 else math.nan,
        inputs=inputs,
        starts=starts,
        lengths=np.diff(starts, append=len(rows)),
    )


def evaluate_actions(
    agent: Agent, data: Experience, minibatch: np.ndarray | None = None, *, log_entropy: bool = True
) -> Evaluation:
    """On a minibatch, or on all rows. The entropy is left at 0 unless it is to be logged or has a weight."""
    inputs, action_layout = data.inputs, agent.layouts.action
    sequences = slice(None) if minibatch is None else minibatch
    if inputs.state is None:
        rows = agent.to_tensor(data.starts[sequences])
        params, value, _ = _forward(agent, [leaf.index_select(0, rows) for leaf in inputs.obs], None)
    else:
        rows, params, value = _unroll(agent, inputs, data.starts[sequences], data.lengths[sequences])
    action = action_layout.nest([leaf.index_select(0, rows) for leaf in inputs.action])
    distribution = Distribution(action_layout, params, None if inputs.mask is None else inputs.mask[rows])
    in_loss = agent.settings.ent_coef > 0 or bool(getattr(agent.settings, "final_ent_coef", None))
    with torch.set_grad_enabled(in_loss):
        entropy = distribution.entropy().mean() if in_loss or log_entropy else params.new_zeros(())
    return Evaluation(rows, distribution.log_prob(action), entropy, value)


def standardise(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-8) if len(values) > 1 else values


def _scaled_rewards(agent: Agent, rows: Rows) -> np.ndarray:
    """Divided by the running standard deviation of the discounted return."""
    discounted = running_returns(rows, agent.settings.gamma, agent.discounted_returns)
    agent.return_moments.update(discounted, agent.process_group)
    return np.clip(rows.columns["reward"] / np.sqrt(agent.return_moments.variance.item() + VARIANCE_FLOOR), -CLIP, CLIP)


def _sequence_starts(rows: Rows, length: int) -> np.ndarray:
    """Cuts each trajectory into sequences of at most this length."""
    last = rows.last_of_trajectory
    trajectory_start = np.concatenate([[0], rows.next_at[:-1] + 1])[np.cumsum(last) - last]
    return np.flatnonzero((np.arange(len(rows)) - trajectory_start) % length == 0)


def _unroll(agent: Agent, inputs: PolicyInputs, starts: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, ...]:
    """Each sequence begins with the state that the worker had. The longest come first, so those still going lead."""
    assert inputs.state is not None
    starts = starts[np.argsort(-lengths, kind="stable")]
    state, steps = inputs.state[agent.to_tensor(starts)], []
    for offset in range(lengths.max()):
        rows = agent.to_tensor(starts[: (lengths > offset).sum()] + offset)
        params, value, state = _forward(agent, [leaf[rows] for leaf in inputs.obs], state[: len(rows)])
        steps.append((rows, params, value))
    return tuple(torch.cat(parts) for parts in zip(*steps, strict=True))


@torch.no_grad()
def _forward_without_gradients(agent: Agent, obs: list[Tensor], state: Tensor | None) -> Output:
    size = max(PASS_BYTES // agent.layouts.obs.nbytes, 1)
    spans = [slice(start, start + size) for start in range(0, len(obs[0]), size)]
    outputs = [_forward(agent, [leaf[span] for leaf in obs], None if state is None else state[span]) for span in spans]
    params, values, states = zip(*outputs, strict=True)
    return Output(torch.cat(params), torch.cat(values).cpu().numpy(), None if state is None else torch.cat(states))


def _forward(agent: Agent, obs: list[Tensor], state: Tensor | None) -> Output:
    module: Any = agent.policy.module
    if agent.can_fuse:
        return forward_fused(module, agent.layouts.obs.nest(obs), state)
    output = call(module, agent.layouts.obs.nest(obs), state)
    if not isinstance(output.value, Tensor) or output.value.numel() != len(obs[0]):
        raise UsageError("To be trained, a policy's forward must return (params, value), with one value for each row.")
    return output._replace(value=output.value.reshape(-1))
