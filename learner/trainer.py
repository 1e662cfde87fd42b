"""One iteration of training: publish, collect, update."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from rollmq.learner.agent import Agent, Context
from rollmq.learner.buffer import Buffer
from rollmq.learner.checkpoint import Checkpoint, State, sha256
from rollmq.learner.policy import Policy, built_by
from rollmq.learner.sampler import BaseSampler, Quota
from rollmq.learner.scores import Scores, mean, score
from rollmq.learner.study import TORCH_GLOBALS
from rollmq.learner.team import ALONE, Team
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import UsageError
from rollmq.schemas.graphs import Graph
from rollmq.schemas.messages import Task
from rollmq.schemas.rows import Layouts
from rollmq.schemas.spaces import to_gym

log = logging.getLogger("rollmq")

RUN_METRICS = ("iteration", "steps", "version", "max_lag", "mean_lag", "dropped_rows", "steps_per_second")
MAX_OPPONENTS = 7  # and one that plays at random


@dataclass(frozen=True)
class Recipe:
    algorithm: Any
    settings: Any
    make_policy: Callable[..., nn.Module] | None = None
    seed: int = 0
    device: str = "cpu"
    threads: int = 1
    batch_steps: int = 0
    batch_episodes: int | None = None
    episodes_per_task: int = 0  # where neither of the two above is set
    flush: bool = False
    self_play: int | None = None
    team: Team = ALONE


@contextlib.contextmanager
def repeatable(recipe: Recipe, *counters: int) -> Iterator[np.random.Generator]:
    """Fixes torch's generator and threads for a while, and gives the host program its own back."""
    rng, device = np.random.default_rng([recipe.seed, *counters]), torch.device(recipe.device)
    gpus = [device] if device.type == "cuda" else []
    # The GPU is made the current one, or each rank would also open a context on the first.
    with TORCH_GLOBALS, torch.random.fork_rng(gpus), torch.cuda.device(device if gpus else -1), torch.enable_grad():
        threads = torch.get_num_threads()
        torch.set_num_threads(recipe.threads)
        torch.default_generator.manual_seed(seed := int(rng.integers(1 << 62)))
        if gpus:
            torch.cuda.manual_seed(seed)
        try:
            yield rng
        finally:
            torch.set_num_threads(threads)


def build_agents(recipe: Recipe, layouts: Mapping[str, Layouts], tensors: Mapping[str, np.ndarray]) -> dict[str, Agent]:
    agents, settings = {}, recipe.settings
    options = {name: getattr(settings, name) for name in ("hidden", "activation", "recurrent")}
    factory = recipe.make_policy or functools.partial(getattr(recipe.algorithm, "network", Policy), **options)
    with repeatable(recipe, 0):
        for name, one in layouts.items():
            module = built_by(factory, to_gym(one.spaces.observation), to_gym(one.spaces.action))
            agents[name] = Agent(module, one, settings, recipe.algorithm, recipe.device, len(layouts), recipe.team)
            if tensors:
                _load(agents[name], name, tensors)
    return agents


def _load(agent: Agent, name: str, tensors: Mapping[str, np.ndarray]) -> None:
    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {
            key.removeprefix(prefix): torch.tensor(value) for key, value in tensors.items() if key.startswith(prefix)
        }

    try:
        agent.load_state_dict(under(f"{name}/agent/"))
    except RuntimeError as error:
        raise UsageError(f"The checkpoint does not fit this policy's network: {error}") from None
    if agent.buffer:
        agent.buffer.go_back(*tensors[f"{name}/buffer"].tolist())
    if agent.optimiser:
        states = {index: under(f"{name}/optimiser/{index}/") for index in range(len(agent.weights))}
        agent.optimiser.load_state_dict(
            agent.optimiser.state_dict() | {"state": {i: s for i, s in states.items() if s}}
        )


def _tensors(agents: Mapping[str, Agent]) -> dict[str, np.ndarray]:
    found: dict[str, torch.Tensor] = {}
    for name, agent in agents.items():
        found |= {f"{name}/agent/{key}": value for key, value in agent.state_dict().items()}
        if agent.buffer:  # its entries are saved apart, as they are too many to copy at each border
            found[f"{name}/buffer"] = torch.tensor([agent.buffer.entries, agent.buffer.rows])
        for index, weight in enumerate(agent.weights if agent.optimiser else ()):
            found |= {f"{name}/optimiser/{index}/{key}": v for key, v in agent.optimiser.state.get(weight, {}).items()}
    return {key: value.cpu().numpy().copy() for key, value in found.items()}


def weights_sha256(checkpoint: Checkpoint) -> str:
    """Of the networks and their observation normalisers."""
    return sha256({key: value for key, value in checkpoint.tensors.items() if "/agent/policy." in key}).hex()


class Trainer:
    """`checkpoint` is always the last border, whatever interrupts an iteration."""

    def __init__(self, sampler: BaseSampler, recipe: Recipe, checkpoint: Checkpoint | None) -> None:
        self._sampler, self._recipe = sampler, recipe
        # Before the wait for workers, which hides most of the time that importing it takes.
        from rollmq.learner.export import Exporter

        spaces = sampler._spaces
        if recipe.self_play and not spaces.multi_agent:
            raise UsageError("--self-play needs a PettingZoo env.")
        self._agents = build_agents(recipe, sampler._layouts, checkpoint.tensors if checkpoint else {})
        self._exporters = {name: Exporter(pair, wary=True) for name, pair in spaces.policies.items()}  # until one fails
        self.checkpoint = checkpoint or Checkpoint(State(spaces, sampler._progress), _tensors(self._agents))
        self.batches: dict[str, Batch] = {}  # the last iteration's; MAML's are those before adaptation

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {name: agent.buffer for name, agent in self._agents.items() if agent.buffer}

    @property
    def steps(self) -> int:
        return self.checkpoint.state.progress.border.steps(self._sampler._spec) * self._recipe.team.size

    def graphs(self) -> dict[str, bytes]:
        """The checkpoint's policies, as they travel. Only between iterations, or after `roll_back`."""
        return {name: self._sampler._graph(name, agent.policy) for name, agent in self._agents.items()}

    def onnx_files(self) -> dict[str, bytes | None]:
        """The same for the run's folder. Where workers run torch, a policy need not export."""
        files: dict[str, bytes | None] = dict(self.graphs())
        for name in files if self._sampler._spec.worker_device else ():
            try:
                files[name] = self._exporters[name](self._agents[name].policy) if name in self._exporters else None
            except UsageError as error:
                log.warning("The run gets no ONNX file, which `rollmq.load`, `serve` and `export` need. %s", error)
                del self._exporters[name]
                files[name] = None
        return files

    def roll_back(self) -> None:
        for name, agent in self._agents.items():
            _load(agent, name, self.checkpoint.tensors)
        self._sampler._go_back(self.checkpoint.state.progress)

    def withdraw_tasks(self, ago: int) -> None:
        """Rolls back, and takes back the tasks that were published so many iterations ago and are in no batch yet."""
        if ago:
            state, changed = self.checkpoint.state, msgspec.structs.replace
            kept, spoilt = state.progress.ahead[:-ago], state.progress.ahead[-ago:]
            base, flush = (state.progress.last, *kept)[-1], self._recipe.flush
            kept += tuple(changed(one, tasks=base.tasks, era=base.era + i * flush) for i, one in enumerate(spoilt, 1))
            progress = changed(state.progress, tasks=base.tasks, era=kept[-1].era, ahead=kept)
            self.checkpoint = replace(self.checkpoint, state=changed(state, progress=progress))
        self.roll_back()

    def iterate(
        self, tasks: tuple[Task, ...] | None, progress: float, on_trial: bool = False
    ) -> tuple[Checkpoint, dict[str, Any]]:
        """Returns the next border, which the caller makes `checkpoint` once it has recorded the metrics.

        For tasks `on_trial` even a stream waits for every slot, so that no env can reject them afterwards.
        """
        state, recipe, sampler = self.checkpoint.state, self._recipe, self._sampler
        opponents = self._opponents(state)
        rivals = [None, *(Graph(data, *state.spaces.policies.values()) for data in opponents)]
        policies = {name: agent.policy for name, agent in self._agents.items()}
        version = sampler.publish(policies, tasks, opponents=rivals if recipe.self_play else None)
        if recipe.flush:
            sampler.flush()
        batches, scores, discounted, each = self._collect(on_trial), {}, {}, {}
        self.batches = batches
        for index, (name, agent) in enumerate(self._agents.items()):
            agent.discounted = discounted[name] = dict(state.discounted.get(name, {}))
            scores[name], each[name] = self._learn(
                agent, batches[name], state.scores.get(name, Scores()), progress, index
            )
        state = State(state.spaces, sampler._progress, state.iteration + 1, scores, discounted, opponents)
        metrics = {"iteration": state.iteration, "steps": sampler._steps * recipe.team.size, "version": version}
        metrics |= self._freshness(batches, version)
        if len(each) == 1:
            return Checkpoint(state, _tensors(self._agents)), metrics | each.popitem()[1]
        return Checkpoint(state, _tensors(self._agents)), metrics | {
            "mean_return": mean_return(state),
            "policies": each,
        }

    def _freshness(self, batches: Mapping[str, Batch], version: int) -> dict[str, Any]:
        sampler = self._sampler
        lags, slots = (np.concatenate([batch[name] for batch in batches.values()]) for name in ("version", "slot"))
        metrics: dict[str, Any] = {
            "max_lag": version - int(lags.min(initial=version)),
            "mean_lag": mean(version - lags),
        }
        metrics["dropped_rows"] = sum(self._recipe.team.gather(sampler.dropped_rows))
        if sampler._pace.stream:
            counts = np.bincount(slots[slots < sampler._spec.slots], minlength=sampler._spec.slots)
            metrics["slot_shares"] = (counts / max(len(slots), 1)).round(6).tolist()
        return metrics

    def _learn(
        self, agent: Agent, batch: Batch, scores: Scores, progress: float, index: int
    ) -> tuple[Scores, dict[str, Any]]:
        recipe, tasks, pace = self._recipe, len(self._sampler._progress.last.tasks), self._sampler._pace
        later: list[Batch] = []
        whole, team = not recipe.batch_steps, recipe.team

        def sample(policies: list[nn.Module]) -> Batch:
            self._sampler.publish(policies)
            later.extend(self._collect().values())
            return later[-1]

        scores, metrics = score(scores, batch, tasks, whole, team.gather)
        if min(team.gather(len(batch))):
            with repeatable(
                recipe, 1, self.checkpoint.state.iteration, index, *([team.rank] if team.rank else [])
            ) as rng:
                context = Context(progress, rng, tasks, sample, bool(pace.lag or pace.stream))
                losses = _as_metrics(recipe.algorithm.update(agent, batch, recipe.settings, context))
                for name in sorted(losses.keys() & {*RUN_METRICS, *metrics}):
                    raise UsageError(
                        f"The algorithm's `update` returns {name!r}, a metric of the run's own. Rename it."
                    )
                # Afterwards, so that the update saw the observations as the workers did.
                agent.policy.observe(batch._rows.obs, team)
                team.follow_first(agent.policy.module)
            if later:
                losses["return_before_adaptation"] = metrics["mean_return"]
                scores, metrics = score(scores, later[-1], tasks, fresh=whole)
            metrics |= losses
        return scores, metrics

    def _collect(self, every_slot: bool = False) -> dict[str, Batch]:
        recipe = self._recipe
        if recipe.batch_steps and every_slot and not self._sampler._pace.external:
            batches = self._sampler._collect(Quota(recipe.batch_steps // self._sampler._spec.slots))
        elif recipe.batch_steps:
            batches = self._sampler.collect(recipe.batch_steps)
        else:
            tasks = len(self._sampler._progress.tasks)
            if not (episodes := recipe.batch_episodes or recipe.episodes_per_task * tasks):
                raise UsageError("--algo maml needs tasks from the first iteration on.")
            if episodes < tasks:
                raise UsageError(
                    f"There are {tasks} tasks and {episodes} episodes in an iteration, so some tasks would never be "
                    "played. Raise --episodes-per-iteration."
                )
            batches = self._sampler.collect(episodes=episodes)
        return batches if isinstance(batches, dict) else dict.fromkeys(self._agents, batches)

    def _opponents(self, state: State) -> tuple[bytes, ...]:
        if self._recipe.self_play and state.iteration % self._recipe.self_play == 0:
            return (*state.opponents, *self.graphs().values())[-MAX_OPPONENTS:]
        return state.opponents


def _as_metrics(figures: Any) -> dict[str, Any]:
    try:
        return {
            str(name): value if type(value) is int else torch.as_tensor(value, dtype=torch.float64).item()
            for name, value in (figures or {}).items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UsageError(f"An algorithm's `update` returns a dict of single numbers, not {figures!r:.200}.") from None


def mean_return(state: State) -> float:
    return mean([value for scores in state.scores.values() for value in scores.returns])
