"""Model-agnostic meta-learning, second order (Finn et al. 2017): a policy gradient inside, TRPO outside."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from rollmq.learner import returns
from rollmq.learner.algorithms import (
    Agent,
    Algorithm,
    Batch,
    Context,
    Count,
    Fraction,
    NetworkSettings,
    NonNegative,
    Positive,
    SamplingNeeds,
    UsageError,
    standardise,
)
from rollmq.learner.algorithms.common.on_policy import PolicyInputs, policy_inputs
from rollmq.learner.policies.distribution import Distribution
from rollmq.learner.policies.networks import CriticFreePolicy
from rollmq.schemas.batch import rows_of
from rollmq.schemas.errors import Error
from rollmq.schemas.rows import Rows

log = logging.getLogger("rollmq")

Weights = dict[str, Tensor]
LINE_SEARCH_STEPS = 10
EPISODES_PER_TASK = 20


@dataclass(frozen=True)
class Settings(NetworkSettings):
    hidden: tuple[Count, ...] = (100, 100)
    activation: Literal["tanh", "relu"] = "relu"
    normalise_obs: bool = False
    inner_lr: NonNegative = 0.5
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 1.0
    max_kl: Positive = 0.01
    cg_steps: Count = 10
    cg_rows: Count = 100  # of each task, for the curvature
    cg_damping: NonNegative = 1e-5


@dataclass(frozen=True)
class TaskData:
    inputs: PolicyInputs
    logp: Tensor
    advantage: Tensor

    def sample(self, count: int, rng: np.random.Generator) -> "TaskData":
        rows, given = torch.from_numpy(rng.permutation(len(self.logp))[:count]), self.inputs
        mask = None if given.mask is None else given.mask[rows]
        inputs = PolicyInputs([leaf[rows] for leaf in given.obs], [leaf[rows] for leaf in given.action], mask, None)
        return TaskData(inputs, self.logp[rows], self.advantage[rows])


Pair = tuple[TaskData, TaskData]  # a task's rows before and after adaptation


def network(*spaces: Any, **options: Any) -> CriticFreePolicy:
    if options["recurrent"]:
        raise UsageError("MAML adapts policies that are not recurrent. Leave out --set recurrent.")
    return CriticFreePolicy(*spaces, **options)


def optimiser(weights: list[Tensor], settings: Settings) -> None:
    """TRPO keeps no state."""


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    if not (settings.scale_actions or context.progress) and isinstance(agent.policy.module, CriticFreePolicy):
        log.warning("MAML scales actions that have two bounds even with scale_actions=false, as inner_lr relies on it")
    before = _by_task(agent, batch, settings, context.tasks)
    adapted = [_adapted(agent, agent.policy, data, settings.inner_lr) for data in before]
    pairs = list(zip(before, _by_task(agent, context.sample(adapted), settings, context.tasks), strict=True))
    loss, gradient, old = meta_gradient(agent, pairs, settings.inner_lr)
    if not gradient.isfinite().all():
        raise Error(f"The loss is {loss} and its gradient is not finite. Lower --set inner_lr.")
    curvature = _curvature(agent, pairs, adapted, settings, context.rng)
    direction = conjugate_gradient(curvature, gradient, settings.cg_steps)
    # The gradient stands in for curvature(direction), which conjugate gradients leave equal along the direction.
    step = direction * (2 * settings.max_kl / (direction @ gradient).clamp(min=1e-12)).sqrt()
    start, share = parameters_to_vector(agent.weights).detach(), 1.0
    for _ in range(LINE_SEARCH_STEPS):
        vector_to_parameters(start - share * step, agent.weights)
        new_loss, kl = _measure(agent, pairs, old, settings.inner_lr)
        if new_loss < loss and kl < settings.max_kl:
            return {"policy_loss": loss, "approx_kl": kl, "step_share": share}
        # The divergence grows with the step's square, so one that is far too long is cut at once.
        share *= min(0.8, max(0.95 * (settings.max_kl / kl) ** 0.5, 0.2)) if kl > 0 else 0.8
    vector_to_parameters(start, agent.weights)
    return {"policy_loss": loss, "approx_kl": 0.0, "step_share": 0.0}


def meta_gradient(agent: Agent, pairs: list[Pair], rate: float) -> tuple[float, Tensor, list[Distribution]]:
    """The loss after adaptation, its gradient through the inner step, and the adapted distributions."""
    module, losses, gradients, distributions = agent.policy.module, [], [], []
    for before, after in pairs:  # one task's graph at a time
        params = _params(agent, module, inner_step(agent, module, before, rate, second_order=True), after.inputs)
        losses.append((loss := _surrogate(agent, params, after)).item())
        gradients.append(_flat_gradient(loss, agent.weights))
        distributions.append(_distribution(agent, params.detach(), after))
    return float(np.mean(losses)), torch.stack(gradients).mean(0), distributions


def _measure(agent: Agent, pairs: list[Pair], old: list[Distribution], rate: float) -> tuple[float, float]:
    """The loss after adaptation, and how far the adapted policies have moved."""
    module, losses, divergences = agent.policy.module, [], []
    for (before, after), reference in zip(pairs, old, strict=True):
        weights = inner_step(agent, module, before, rate, second_order=False)
        with torch.no_grad():
            params = _params(agent, module, weights, after.inputs)
            losses.append(_surrogate(agent, params, after).item())
            divergences.append(reference.kl(_distribution(agent, params, after)).mean().item())
    return float(np.mean(losses)), float(np.mean(divergences))


def _curvature(
    agent: Agent, pairs: list[Pair], adapted: list[nn.Module], settings: Settings, rng: np.random.Generator
) -> Callable[[Tensor], Tensor]:
    """Products with the Hessian of that distance, on a sample of rows. It only steers: the line search sees all."""
    module, divergences = agent.policy.module, []
    for pair, policy in zip(pairs, adapted, strict=True):
        before, after = (data.sample(settings.cg_rows, rng) for data in pair)
        rough = inner_step(agent, module, before, settings.inner_lr, second_order=True)
        # The values of the true inner step, with the derivatives of the sample's.
        weights = {
            name: policy.get_parameter(f"module.{name}").detach() + (w - w.detach()) for name, w in rough.items()
        }
        params = _params(agent, module, weights, after.inputs)
        divergences.append(_distribution(agent, params.detach(), after).kl(_distribution(agent, params, after)).mean())
    slope = _flat_gradient(torch.stack(divergences).mean(), agent.weights, create_graph=True)
    return lambda vector: (
        _flat_gradient(slope @ vector, agent.weights, retain_graph=True) + settings.cg_damping * vector
    )


def adapt(agent: Agent, batch: Batch, settings: Settings, policies: list) -> list[nn.Module]:
    """For each task, a copy of its policy after one gradient step on that task's rows."""
    tasks = _by_task(agent, batch, settings, len(policies))
    return [_adapted(agent, policy, data, settings.inner_lr) for policy, data in zip(policies, tasks, strict=True)]


def _adapted(agent: Agent, policy: Any, data: TaskData, rate: float) -> nn.Module:
    duplicate = copy.deepcopy(policy)
    duplicate.module.load_state_dict(inner_step(agent, policy.module, data, rate, second_order=False), strict=False)
    return duplicate


def inner_step(agent: Agent, module: nn.Module, data: TaskData, rate: float, second_order: bool) -> Weights:
    weights: Weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    loss = _surrogate(agent, _params(agent, module, weights, data.inputs), data)
    gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=second_order, materialize_grads=True)
    return {name: weight - rate * gradient for (name, weight), gradient in zip(weights.items(), gradients, strict=True)}


def conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, steps: int) -> Tensor:
    solution, residual, direction = torch.zeros_like(target), target, target
    for _ in range(steps):
        if (size := residual @ residual) < 1e-12:
            break
        image = product(direction)
        length = size / (direction @ image)
        solution, residual = solution + length * direction, residual - length * image
        direction = residual + (residual @ residual) / size * direction
    return solution


def _flat_gradient(value: Tensor, weights: Sequence[Tensor], **options: Any) -> Tensor:
    parts = torch.autograd.grad(value, weights, materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


def _params(agent: Agent, module: nn.Module, weights: Weights, inputs: PolicyInputs) -> Tensor:
    output = torch.func.functional_call(module, weights, (agent.layouts.obs.nest(inputs.obs),))
    return output if isinstance(output, Tensor) else output[0]


def _distribution(agent: Agent, params: Tensor, data: TaskData) -> Distribution:
    return Distribution(agent.layouts.action, params, data.inputs.mask)


def _surrogate(agent: Agent, params: Tensor, data: TaskData) -> Tensor:
    """In this ratio form the outer gradient also sees how the weights shaped the first batch."""
    logp = _distribution(agent, params, data).log_prob(agent.layouts.action.nest(data.inputs.action))
    return -((logp - data.logp).exp() * data.advantage).mean()


def _by_task(agent: Agent, batch: Batch, settings: Settings, tasks: int) -> list[TaskData]:
    if agent.policy.state_size:
        raise UsageError("Only a policy that is not recurrent can be adapted to tasks.")
    parts = [rows_of(batch).take(np.flatnonzero(batch["task"] == task)) for task in range(tasks)]
    if not all(map(len, parts)):
        raise UsageError(f"Each of the {tasks} tasks needs an episode. Raise --episodes-per-iteration.")
    return [
        TaskData(policy_inputs(agent, r), agent.to_tensor(r.columns["logp"]), agent.to_tensor(advantages))
        for r, advantages in zip(parts, (_advantages(_of_fixed_size(agent, r), settings) for r in parts), strict=True)
    ]


def _of_fixed_size(agent: Agent, rows: Rows) -> Rows:
    """A linear baseline can make nothing of a text's bytes, or of items in any order."""
    pairs = zip(agent.layouts.obs.leaves, rows.obs, strict=True)
    return replace(rows, obs=[values for leaf, values in pairs if not leaf.varies])


def _advantages(rows: Rows, settings: Settings) -> np.ndarray:
    """Against a baseline that is linear in the observation, its square and the time (Duan et al. 2016)."""
    reward, last, time = rows.columns["reward"], rows.last_of_trajectory, rows.columns["t"][:, None] / 100
    flat = [leaf.reshape(len(rows), -1) for leaf in rows.obs]
    obs = np.concatenate(flat, 1).astype(np.float64) if flat else np.zeros((len(rows), 0))
    obs = obs if obs.shape[1] <= 256 else obs[:, :0]  # the fit would cost more than the network
    features = torch.from_numpy(np.concatenate([obs, obs**2, time ** np.arange(4)], 1))
    target = torch.from_numpy(returns.sum_backward(reward, settings.gamma, last))
    # In torch, whose thread count the run fixes; NumPy's would follow the machine.
    gram = features.T @ features
    ridge = (1e-5 + 1e-12 * gram.trace()) * torch.eye(len(gram))
    value = (features @ torch.linalg.solve(gram + ridge, features.T @ target)).numpy()
    _, advantage = returns.vtrace(
        reward, value, np.roll(value, -1), last, last, gamma=settings.gamma, lam=settings.gae_lambda
    )
    return standardise(torch.from_numpy(advantage)).float().numpy()


ALGORITHM = Algorithm(
    settings=Settings,
    update=update,
    sampling=SamplingNeeds(episodes_per_task=EPISODES_PER_TASK, samples_in_update=True),
    network=network,
    optimiser=optimiser,
    policy_gradient=True,
)
