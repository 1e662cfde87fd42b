"""One policy in training, and the steps that on-policy algorithms share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn

from rollmq.learner import returns
from rollmq.learner.adam import Adam
from rollmq.learner.buffer import Buffer
from rollmq.learner.devices import Uploader
from rollmq.learner.distribution import Distribution
from rollmq.learner.normalise import CLIP, Moments, Normalised
from rollmq.learner.policy import Output, Policy, call, design_of
from rollmq.learner.team import ALONE, Team
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.rows import MASK, Layouts, Rows
from rollmq.schemas.spaces import Arrays, to_gym

Count = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e30)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
PASS_BYTES = 8 << 20  # of observations in one pass without gradients


@dataclass(frozen=True)
class NetworkSettings:
    hidden: tuple[Count, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    recurrent: Literal["gru", "lstm"] | None = None
    normalise_obs: bool = True


@dataclass(frozen=True)
class ActorCriticSettings(NetworkSettings):
    lr: Weight = 3e-3
    anneal_lr: bool = True
    gamma: Share = 0.98
    gae_lambda: Share = 0.9
    ent_coef: Weight = 0.0
    vf_coef: Weight = 0.5
    max_grad_norm: Positive = 0.5
    normalise_reward: bool = True
    bptt: Count = 16


@dataclass(frozen=True)
class Context:
    """What an update may use besides its batch."""

    progress: float  # from 0 to 1
    rng: np.random.Generator
    tasks: int
    sample: Callable[[list[nn.Module]], Batch]  # another batch of these tasks, with a policy for each
    lagged: bool = False  # the run's batches may come from older weights


@dataclass(frozen=True)
class Inputs:
    """What the network needs to say how likely each row's action was."""

    obs: list[Tensor]
    action: list[Tensor]
    mask: Tensor | None
    state: Tensor | None


@dataclass(frozen=True)
class Experience:
    inputs: Inputs
    logp: Tensor  # under the weights from which this update starts
    weight: Tensor  # how far each row counts, given that older weights may have chosen its action
    advantage: Tensor
    target: Tensor
    starts: np.ndarray  # of the sequences that a minibatch takes whole: single rows, unless the policy is recurrent
    lengths: np.ndarray
    explained_variance: float


def adam(weights: list[Any], settings: Any) -> Adam:
    return Adam(weights, settings.lr, eps=1e-5)


class Agent(nn.Module):
    """`policy` is published, `helpers` are not. Both are in the checkpoint, with the optimiser and any buffer."""

    def __init__(
        self,
        module: nn.Module,
        layouts: Layouts,
        settings: Any,
        algorithm: Any,
        device: str,
        peers: int = 1,
        team: Team = ALONE,
    ) -> None:
        super().__init__()
        self.policy = Normalised(module, layouts.obs, settings.normalise_obs)
        self._fuses = type(module) is Policy and design_of(module) is not None
        self.helpers = nn.ModuleDict()
        self.return_moments = Moments()
        self.buffer: Buffer | None = None
        self.layouts, self.settings, self.device = layouts, settings, torch.device(device)
        self.tensor = Uploader(self.device)
        self.peers = peers  # the run's agents, this one included
        self.observation_space, self.action_space = to_gym(layouts.spaces.observation), to_gym(layouts.spaces.action)
        self.discounted: dict[str, float] = {}  # the running episodes' returns, which scale the rewards
        if hasattr(algorithm, "prepare"):
            algorithm.prepare(self, settings)
        self.to(self.device)
        self.weights = [weight for weight in self.parameters() if weight.requires_grad]
        try:
            self.optimiser = getattr(algorithm, "optimiser", adam)(self.weights, settings)
        except ValueError as error:
            raise UsageError(f"The optimiser refuses its settings: {error}. Correct --set.") from error
        self.team, averaging = team, team.averaging(self.weights)
        # The method, as a submodule would be in the checkpoint.
        self._shared = averaging.__call__ if averaging else lambda loss: loss

    def inputs(self, rows: Rows) -> Inputs:
        mask, state = (rows.columns.get(name) for name in (MASK, "state"))
        return Inputs(
            self.prepared(rows.obs),
            [self.tensor(array) for array in rows.action],
            None if mask is None else self.tensor(mask),
            None if state is None else self.tensor(state),
        )

    def prepared(self, obs: Arrays) -> list[Tensor]:
        return self.policy.prepare([self.tensor(array) for array in obs])

    def experience(self, batch: Batch, lagged: bool = False) -> Experience:
        rows, settings = batch._rows, self.settings
        inputs, last = self.inputs(rows), returns.last_rows(rows)
        params, value, state = self._outputs(inputs.obs, inputs.state)
        logp, weight = rows.columns["logp"], np.ones(len(rows))
        if lagged:
            distribution = Distribution(self.layouts.action, params, inputs.mask)
            logp = distribution.log_prob(self.layouts.action.nest(inputs.action)).cpu().numpy()
            weight = np.exp(np.minimum(logp - rows.columns["logp"], 0.0))
        next_value = np.roll(value, -1)
        _, next_value[rows.next_at], _ = self._outputs(
            self.prepared(rows.next_obs), state if state is None else state[rows.next_at]
        )
        reward = rows.columns["reward"]
        if settings.normalise_reward:
            self.return_moments.update(returns.sum_forward(rows, reward, settings.gamma, self.discounted), self.team)
            reward = np.clip(reward / np.sqrt(self.return_moments.variance.item() + 1e-8), -CLIP, CLIP)
        ended = rows.columns["terminated"]
        target, advantage = returns.vtrace(
            reward, value, next_value, ended, last, weight=weight, gamma=settings.gamma, lam=settings.gae_lambda
        )
        starts = np.arange(len(rows))
        if inputs.state is not None:
            first = np.concatenate([[0], rows.next_at[:-1] + 1])[np.cumsum(last) - last]
            starts = np.flatnonzero((starts - first) % settings.bptt == 0)
        explained = float(1 - (target - value).var() / target.var()) if target.var() > 0 else math.nan
        logp32, weight32, advantage32, target32 = (
            self.tensor(array.astype(np.float32)) for array in (logp, weight, advantage, target)
        )
        lengths = np.diff(starts, append=len(rows))
        return Experience(inputs, logp32, weight32, advantage32, target32, starts, lengths, explained)

    @torch.no_grad()
    def _outputs(self, obs: list[Tensor], state: Tensor | None) -> Output:
        size = max(PASS_BYTES // self.layouts.obs.nbytes, 1)
        spans = [slice(start, start + size) for start in range(0, len(obs[0]), size)]
        outputs = [self._call([leaf[span] for leaf in obs], state if state is None else state[span]) for span in spans]
        params, values, states = zip(*outputs, strict=True)
        return Output(torch.cat(params), torch.cat(values).cpu().numpy(), None if state is None else torch.cat(states))

    def _call(self, obs: list[Tensor], state: Tensor | None) -> Output:
        module, nested = self.policy.module, self.layouts.obs.nest(obs)
        if self._fuses:
            return Output(*Policy._forward(module, nested, state, fuse=True))  # type: ignore[arg-type]
        output = call(module, nested, state)
        if not isinstance(output.value, Tensor) or output.value.numel() != len(obs[0]):
            raise UsageError(
                "To be trained, a policy's forward must return (params, value), with one value for each row."
            )
        return output._replace(value=output.value.reshape(-1))

    def minibatches(self, experience: Experience, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Shuffled sequences, in even parts of about `size` rows over all ranks."""
        rows, sequences = zip(*self.team.gather((len(experience.logp), len(experience.starts))), strict=True)
        count = min(max(round(sum(rows) / size), 1), *sequences)
        yield from np.array_split(rng.permutation(len(experience.starts)), count)

    def evaluate(
        self, experience: Experience, sequences: np.ndarray, logged: bool = True
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Which rows these sequences hold; and their log-probabilities, mean entropy and values, with gradients.

        An entropy that is neither `logged` nor in the loss is left at 0.
        """
        inputs, starts = experience.inputs, experience.starts[sequences]
        if inputs.state is None:
            rows = self.tensor(starts)
            params, value, _ = self._call([leaf.index_select(0, rows) for leaf in inputs.obs], None)
        else:
            rows, params, value = self._unroll(inputs, starts, experience.lengths[sequences])
        action = self.layouts.action.nest([leaf.index_select(0, rows) for leaf in inputs.action])
        distribution = Distribution(self.layouts.action, params, None if inputs.mask is None else inputs.mask[rows])
        with torch.set_grad_enabled(rewarded := self.settings.ent_coef > 0):
            entropy = distribution.entropy().mean() if rewarded or logged else params.new_zeros(())
        return rows, distribution.log_prob(action), entropy, value

    def _unroll(self, inputs: Inputs, starts: np.ndarray, lengths: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Each sequence begins with the state that the worker had. Longest first, so that those still going lead."""
        assert inputs.state is not None
        starts = starts[np.argsort(-lengths, kind="stable")]
        state, steps = inputs.state[self.tensor(starts)], []
        for offset in range(lengths.max()):
            rows = self.tensor(starts[: (lengths > offset).sum()] + offset)
            params, value, state = self._call([leaf[rows] for leaf in inputs.obs], state[: len(rows)])
            steps.append((rows, params, value))
        rows, params, value = (torch.cat(parts) for parts in zip(*steps, strict=True))
        return rows, params, value

    def set_rate(self, progress: float) -> float:
        rate = self.settings.lr * (1 - progress if self.settings.anneal_lr else 1)
        for group in self.optimiser.param_groups:
            group["lr"] = rate
        return rate

    def descend(self, loss: Tensor) -> Tensor:
        """One step of the optimiser. Returns the gradient's norm before clipping."""
        for weight in self.weights:
            weight.grad = None
        self._shared(loss).backward()
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if not math.isfinite(size := norm.item()) or not math.isfinite(loss.item()):
            raise Error(
                f"The loss is {loss.item()} and its gradient's norm {size}, so these weights were not published. "
                "Lower the learning rate (--set lr=...), or check the scale of rewards and observations."
            )
        if size > (limit := getattr(self.settings, "max_grad_norm", math.inf)):
            torch._foreach_mul_(gradients, norm.new_tensor(limit / size))  # a number would be wrapped for each
        self.optimiser.step()
        return norm


def standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std() + 1e-8) if len(values) > 1 else values


def means(records: list[dict[str, Tensor]]) -> dict[str, float]:
    if not records:
        return {}
    stacked = torch.stack([value.detach() for record in records for value in record.values()])
    return dict(zip(records[0], stacked.view(len(records), -1).mean(0).tolist(), strict=True))
