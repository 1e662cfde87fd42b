"""Steps of gradient descent on an agent's policy, made by the kernels on flat copies of its tensors."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from rollmq.learner.algorithms.common.adam import BETAS, EPSILON
from rollmq.learner.algorithms.common.agent import Agent, not_finite
from rollmq.learner.algorithms.common.on_policy import Experience
from rollmq.learner.native.weight_layout import actor_critic_layout, kernel_actions, kernel_heads, kernel_units
from rollmq.native import _kernels


class StepMetrics(NamedTuple):
    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float
    grad_norm: float


class Descent:
    """`finish` gives the agent its new weights, and its optimiser the state that torch's own steps would have left."""

    def __init__(self, agent: Agent, data: Experience, *, clip: float = 0.0, standardise: bool = True) -> None:
        policy: Any = agent.policy.module
        self._agent, settings, action = agent, agent.settings, agent.layouts.action
        widths = policy.encoder.width, *settings.hidden, policy.actor.head.out_features
        scale = None if policy.env_units is None else policy.env_units.numpy()
        relu = settings.activation == "relu"
        self._model = np.array(widths, np.int32), relu, kernel_heads(action), kernel_units(action, scale)
        self._batch = _columns(agent, data)
        self._loss = clip, settings.vf_coef, settings.ent_coef, standardise

        self._layout = actor_critic_layout(widths, action)
        self._weights = self._layout.pack(weight.detach().numpy() for weight in agent.weights)
        self.gradient = np.empty_like(self._weights)
        states = [agent.optimiser.state.get(weight, {}) for weight in agent.weights]
        names = ["square_avg"] if isinstance(agent.optimiser, torch.optim.RMSprop) else ["exp_avg", "exp_avg_sq"]
        self._moments = {name: self._layout.pack(np.asarray(one.get(name, 0)) for one in states) for name in names}
        self._steps = int(states[0].get("step", 0))

    def step(self, rows: np.ndarray) -> StepMetrics:
        losses = _kernels.gradient(self._model, self._batch, self._loss, self._weights, rows, self.gradient)
        metrics, settings = StepMetrics(*losses, _kernels.norm(self.gradient)), self._agent.settings
        loss = metrics.policy_loss + settings.vf_coef * metrics.value_loss - settings.ent_coef * metrics.entropy
        if not (math.isfinite(loss) and math.isfinite(metrics.grad_norm)):
            raise not_finite(loss, metrics.grad_norm)
        factor = settings.max_grad_norm / max(metrics.grad_norm, settings.max_grad_norm)
        self._steps += 1
        moments, options = self._moments, self._agent.optimiser.param_groups[0]
        if "square_avg" in moments:
            rate, alpha, epsilon = options["lr"], options["alpha"], options["eps"]
            _kernels.rmsprop(self._weights, self.gradient, moments["square_avg"], factor, rate, alpha, epsilon)
        else:
            mean, square = moments["exp_avg"], moments["exp_avg_sq"]
            _kernels.adam(
                self._weights, self.gradient, mean, square, factor, options["lr"], *BETAS, EPSILON, self._steps
            )
        return metrics

    @torch.no_grad()
    def finish(self) -> None:
        moments = {name: self._layout.unpack(flat) for name, flat in self._moments.items()}
        for index, (weight, values) in enumerate(
            zip(self._agent.weights, self._layout.unpack(self._weights), strict=True)
        ):
            weight.copy_(torch.from_numpy(values))
            state = {name: torch.from_numpy(tensors[index]) for name, tensors in moments.items()}
            self._agent.optimiser.state[weight] = {"step": torch.tensor(float(self._steps)), **state}


def _columns(agent: Agent, data: Experience) -> tuple[np.ndarray | None, ...]:
    policy: Any = agent.policy.module
    inputs = data.inputs
    features = policy.encoder(agent.layouts.obs.nest(inputs.obs))
    actions = kernel_actions(agent.layouts.action, [leaf.numpy() for leaf in inputs.action])
    tensors = features, torch.from_numpy(actions), inputs.mask, data.logp, data.advantage, data.weight, data.target
    return tuple(None if tensor is None else np.require(tensor.numpy(), requirements=["C", "A"]) for tensor in tensors)
