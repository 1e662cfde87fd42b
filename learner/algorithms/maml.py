"""Model-agnostic meta-learning, second order (Finn et al. 2017): a policy gradient inside, TRPO outside."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from rollmq.learner import returns
from rollmq.learner.agent import Agent, Context, Count, Inputs, NetworkSettings, Positive, Share, Weight, standardised
from rollmq.learner.distribution import Distribution
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.rows import Rows

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Settings(NetworkSettings):
    hidden: tuple[Count, ...] = (100, 100)
    activation: Literal["tanh", "relu"] = "relu"
    normalise_obs: bool = False
    inner_lr: Weight = 0.5
    gamma: Share = 0.99
    gae_lambda: Share = 1.0
    max_kl: Positive = 0.01
    cg_steps: Count = 10
    cg_damping: Weight = 1e-5


@dataclass(frozen=True)
class TaskData:
    inputs: Inputs
    logp: Tensor
    advantage: Tensor


def optimiser(weights: list[Tensor], settings: Settings) -> None:
    """TRPO keeps no state."""


def update(agent: Agent, batch: Batch, settings: Settings, context: Context) -> dict[str, float]:
    module = agent.policy.module
    before = _by_task(agent, batch, settings, context.tasks)
    after = _by_task(
        agent, context.sample(adapt(agent, batch, settings, [agent.policy] * context.tasks)), settings, context.tasks
    )

    def adapted(task: int, second_order: bool) -> Distribution:
        weights = inner_step(agent, module, before[task], settings.inner_lr, second_order)
        with torch.set_grad_enabled(second_order):
            return _distribution(agent, module, weights, after[task].inputs)

    def measure(second_order: bool) -> tuple[Tensor, Tensor]:
        now = [adapted(task, second_order) for task in range(context.tasks)]
        losses = [_surrogate(agent, distribution, data) for distribution, data in zip(now, after, strict=True)]
        return torch.stack(losses).mean(), torch.stack([a.kl(b).mean() for a, b in zip(old, now, strict=True)]).mean()

    old = [adapted(task, False) for task in range(context.tasks)]
    loss, kl = measure(True)
    gradient = _flat_gradient(loss, agent.weights, retain_graph=True)
    if not gradient.isfinite().all():
        raise Error(f"The loss is {loss.item()} and its gradient is not finite. Lower --set inner_lr.")
    kl_gradient = _flat_gradient(kl, agent.weights, create_graph=True)

    def curvature(vector: Tensor) -> Tensor:
        return _flat_gradient(kl_gradient @ vector, agent.weights, retain_graph=True) + settings.cg_damping * vector

    direction = conjugate_gradient(curvature, gradient, settings.cg_steps)
    step = direction * (2 * settings.max_kl / (direction @ curvature(direction)).clamp(min=1e-12)).sqrt()
    start, metrics = parameters_to_vector(agent.weights).detach(), {"policy_loss": loss.item(), "approx_kl": 0.0}
    for shrink in 0.8 ** np.arange(15):
        vector_to_parameters(start - shrink * step, agent.weights)
        new_loss, new_kl = measure(False)
        if new_loss < loss and new_kl < settings.max_kl:
            return metrics | {"approx_kl": new_kl.item(), "step_share": float(shrink)}
    vector_to_parameters(start, agent.weights)
    return metrics | {"step_share": 0.0}


def adapt(agent: Agent, batch: Batch, settings: Settings, policies: list) -> list[nn.Module]:
    """For each task, a copy of its policy after one gradient step on that task's rows."""
    result = []
    for policy, data in zip(policies, _by_task(agent, batch, settings, len(policies)), strict=True):
        weights = inner_step(agent, policy.module, data, settings.inner_lr, second_order=False)
        result.append(duplicate := copy.deepcopy(policy))
        duplicate.module.load_state_dict(weights, strict=False)
    return result


def inner_step(agent: Agent, module: nn.Module, data: TaskData, rate: float, second_order: bool) -> Weights:
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    loss = _surrogate(agent, _distribution(agent, module, weights, data.inputs), data)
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


def _flat_gradient(value: Tensor, weights: list[Tensor], **options: bool) -> Tensor:
    return torch.cat(
        [part.reshape(-1) for part in torch.autograd.grad(value, weights, materialize_grads=True, **options)]
    )  # type: ignore[arg-type]


def _distribution(agent: Agent, module: nn.Module, weights: Weights, inputs: Inputs) -> Distribution:
    output = torch.func.functional_call(module, weights, (agent.layouts.obs.nest(inputs.obs),))
    return Distribution(agent.layouts.action, output if isinstance(output, Tensor) else output[0], inputs.mask)


def _surrogate(agent: Agent, distribution: Distribution, data: TaskData) -> Tensor:
    """In this ratio form the outer gradient also sees how the weights shaped the first batch."""
    ratio = (distribution.log_prob(agent.layouts.action.nest(data.inputs.action)) - data.logp).exp()
    return -(ratio * data.advantage).mean()


def _by_task(agent: Agent, batch: Batch, settings: Settings, tasks: int) -> list[TaskData]:
    if agent.policy.state_size:
        raise UsageError("MAML adapts policies that are not recurrent. Leave out --set recurrent.")
    parts = [batch._rows.take(np.flatnonzero(batch["task"] == task)) for task in range(tasks)]
    if not all(map(len, parts)):
        raise UsageError(f"Each of the {tasks} tasks needs an episode. Raise --episodes-per-iteration.")
    return [
        TaskData(agent.inputs(r), agent.tensor(r.columns["logp"]), agent.tensor(_advantages(r, settings)))
        for r in parts
    ]


def _advantages(rows: Rows, settings: Settings) -> np.ndarray:
    """Against a baseline that is linear in the observation, its square and the time (Duan et al. 2016)."""
    reward, last, time = rows.columns["reward"], returns.last_rows(rows), rows.columns["t"][:, None] / 100
    obs = np.concatenate([leaf.reshape(len(rows), -1) for leaf in rows.obs], 1).astype(np.float64)
    obs = obs if obs.shape[1] <= 256 else obs[:, :0]  # the fit would cost more than the network
    features = torch.from_numpy(np.concatenate([obs, obs**2, time ** np.arange(4)], 1))
    target = torch.from_numpy(returns.sum_backward(reward, settings.gamma, last))
    # In torch, whose thread count the run fixes; NumPy's would follow the machine.
    gram = features.T @ features
    ridge = (1e-5 + 1e-12 * gram.trace()) * torch.eye(len(gram))
    value = (features @ torch.linalg.solve(gram + ridge, features.T @ target)).numpy()
    advantage = returns.advantages(
        reward, value, np.roll(value, -1), last, last, gamma=settings.gamma, lam=settings.gae_lambda
    )
    return standardised(torch.from_numpy(advantage)).float().numpy()
