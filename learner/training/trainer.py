"""One iteration of training: publish the policy, collect a batch, and update."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from rollmq.learner.algorithms.common.interface import Context
from rollmq.learner.algorithms.common.replay_buffer import ReplayBuffer
from rollmq.learner.collection.batch_sampler import BatchRequest, BatchSampler
from rollmq.learner.collection.snapshot import SamplerProgress
from rollmq.learner.device_exactness import inexact_cause
from rollmq.learner.memory import SMALLER_BATCH, check_fit, order_needs
from rollmq.learner.storage.checkpoint import Checkpoint, TrainingState
from rollmq.learner.storage.initial_weights import InitialWeights
from rollmq.learner.storage.tasks_file import Tasks
from rollmq.learner.training.engine import NetworkFacts, engine_of
from rollmq.learner.training.episode_statistics import (
    EpisodeStatistics,
    episode_metrics,
    mean,
    mean_return,
    update_statistics,
)
from rollmq.learner.training.trainer_config import TrainerConfig
from rollmq.learner.training.unused_hyperparameters import warn_of_unused_hyperparameters
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError
from rollmq.schemas.policy_file import PolicyGraph
from rollmq.schemas.wire.orders import Order

log = logging.getLogger("rollmq")

RUN_METRICS = ("iteration", "steps", "version", "max_lag", "mean_lag", "dropped_rows", "steps_per_second")
MAX_OPPONENTS = 7  # and one that plays at random
LARGE_POLICY_MB = 32  # the usual CNN on 84x84 frames has 7


class Trainer:
    """`checkpoint` is always the state between two iterations, whatever interrupts one."""

    def __init__(
        self,
        sampler: BatchSampler,
        config: TrainerConfig,
        checkpoint: Checkpoint | None,
        initial: InitialWeights | None = None,
    ) -> None:
        # Before the wait for workers, which hides most of the time that these imports take.
        exporter = "mlp_onnx" if config.settings.engine == "native" else "onnx_export"
        for module in (f"rollmq.learner.export.{exporter}", "onnxruntime"):
            importlib.import_module(module)
        spaces = sampler.spaces
        if config.settings.self_play and not spaces.multi_agent:
            raise UsageError("--self-play needs a PettingZoo env.")
        config = config.for_layouts(sampler.layouts.values())
        self.sampler, self._config, self._settings, self._engine = sampler, config, config.settings, engine_of(config)
        self.engine_name = config.settings.engine
        with _memory_errors():
            self.agents = self._engine.build_agents(config, sampler.layouts, checkpoint.tensors if checkpoint else {})
        self._check_memory()
        if initial:
            initial.check_spaces(spaces)
            self._engine.load_agents(self.agents, initial.over(self._engine.agent_tensors(self.agents)))
            initial.check_outputs(self.onnx_files())
        facts = {name: self._engine.network_facts(agent) for name, agent in self.agents.items()}
        if not config.settings.rank:
            log.info("%s", config.engine_notice)
            warn_of_unused_hyperparameters(config, [(sampler.layouts[name], own) for name, own in facts.items()])
        for name, own in facts.items():
            _log_size("The policy" if len(facts) == 1 else f"The policy {name!r}", own)
        if cause := inexact_cause(config.settings.device, "--device"):
            sampler.note_inexact(cause)
        self.checkpoint = checkpoint or Checkpoint(
            TrainingState(spaces, sampler.progress), self._engine.agent_tensors(self.agents)
        )
        self.batches: dict[str, Batch] = {}  # of the last iteration, without any that its update sampled

    def _check_memory(self) -> None:
        """Before any step is ordered. A replay buffer takes its memory only as it fills."""
        settings, sampler = self._settings, self.sampler
        if self._config.whole_episodes:
            order = Order(0, episodes=settings.episodes_per_iteration or 1)
        else:
            order = Order(0, stream=settings.steps_per_batch) if settings.streams else Order(0, steps=settings.horizon)
        needs, advice = order_needs(sampler.spec, sampler.layouts.values(), order, settings.lag), SMALLER_BATCH
        if buffers := self.replay_buffers.values():
            needs["the replay buffer"] = sum(buffer.capacity * buffer.entry_bytes for buffer in buffers)
            advice += " --set buffer=N lowers the buffer."
        check_fit(needs, advice)

    def iterate(
        self, tasks: Tasks | None, progress: float, unconfirmed_tasks: bool = False
    ) -> tuple[Checkpoint, dict[str, Any]]:
        """Returns the next checkpoint, which the caller assigns once it has recorded the metrics.

        For `unconfirmed_tasks` even a stream waits for every slot, so that no env can reject them afterwards.
        """
        before, sampler = self.checkpoint.state, self.sampler
        opponents = self._opponents(before)
        version = self._publish(tasks, opponents)
        self.batches = self._collect(every_slot=unconfirmed_tasks)

        statistics, discounted, policy_metrics = {}, {}, {}
        for index, (name, agent) in enumerate(self.agents.items()):
            agent.discounted_returns = discounted[name] = dict(before.discounted.get(name, {}))
            so_far = before.statistics.get(name, EpisodeStatistics())
            statistics[name], policy_metrics[name] = self._learn(index, agent, self.batches[name], so_far, progress)

        after = TrainingState(before.spaces, sampler.progress, before.iteration + 1, statistics, discounted, opponents)
        steps = sampler.steps * self._settings.ranks
        metrics: dict[str, Any] = {"iteration": after.iteration, "steps": steps, "version": version}
        metrics |= self._freshness_metrics(version)
        if len(policy_metrics) == 1:
            metrics |= policy_metrics.popitem()[1]
        else:
            metrics |= {"mean_return": mean_return(statistics.values()), **episode_metrics(statistics.values())}
            metrics["policies"] = policy_metrics
        return Checkpoint(after, self._engine.agent_tensors(self.agents)), metrics

    def _opponents(self, state: TrainingState) -> tuple[bytes, ...]:
        if self._settings.self_play and state.iteration % self._settings.self_play == 0:
            return (*state.opponents, *self.graphs().values())[-MAX_OPPONENTS:]
        return state.opponents

    def _publish(self, tasks: Tasks | None, opponents: tuple[bytes, ...]) -> int:
        frozen = None
        if self._settings.self_play:
            frozen = [None, *(PolicyGraph(graph, *self.sampler.spaces.policies.values()) for graph in opponents)]
        policies = {name: agent.policy for name, agent in self.agents.items()}
        version = self.sampler.publish(policies, tasks, opponents=frozen)
        if self._settings.flush_every_iteration:
            self.sampler.flush()
        return version

    def _collect(self, every_slot: bool = False) -> dict[str, Batch]:
        settings, sampler = self._settings, self.sampler
        if self._config.whole_episodes:
            return sampler.collect(sampler.request(episodes=self._episodes_per_batch()))
        if every_slot and not settings.external:
            return sampler.collect(BatchRequest(steps=settings.horizon))
        return sampler.collect(sampler.request(settings.steps_per_batch))

    def _episodes_per_batch(self) -> int:
        tasks = len(self.sampler.progress.tasks)
        episodes = self._settings.episodes_per_iteration or self._config.algorithm.sampling.episodes_per_task * tasks
        if not episodes:
            raise UsageError(f"{self._config.algorithm_flag} needs tasks from the first iteration on.")
        if episodes < tasks:
            raise UsageError(
                f"There are {tasks} tasks and {episodes} episodes in an iteration, so some tasks would never be "
                "played. Raise --episodes-per-iteration."
            )
        return episodes

    def _learn(
        self, index: int, agent: Any, batch: Batch, statistics: EpisodeStatistics, progress: float
    ) -> tuple[EpisodeStatistics, dict[str, Any]]:
        config, ranks, tasks = self._config, self._config.process_group, len(self.sampler.progress.last.tasks)
        statistics, metrics = update_statistics(statistics, batch, tasks, config.whole_episodes, ranks.gather)
        if not min(ranks.gather(len(batch))):
            return statistics, metrics
        later_batches: list[Batch] = []

        def sample(policies: list[Any]) -> Batch:
            if not config.algorithm.sampling.samples_in_update:  # under a lag, older weights would make the batch
                raise UsageError("To call `context.sample`, declare sampling=SamplingNeeds(samples_in_update=True).")
            self.sampler.publish(policies)
            later_batches.extend(self._collect().values())
            return later_batches[-1]

        rank = [ranks.rank] if ranks.rank else []  # the first rank draws what a single learner would
        context = partial(Context, progress, tasks=tasks, sample=sample, lagged=self._settings.samples_ahead)
        with _memory_errors():
            losses = self._engine.update(config, agent, batch, context, self.checkpoint.state.iteration, index, *rank)
        for cause in self._engine.inexact_causes(agent):
            self.sampler.note_inexact(cause)
        for name in sorted(losses.keys() & {*RUN_METRICS, *metrics}):
            raise UsageError(f"The algorithm's `update` returns {name!r}, a metric of the run's own. Rename it.")
        if later_batches:
            losses["return_before_adaptation"] = metrics["mean_return"]
            statistics, metrics = update_statistics(statistics, later_batches[-1], tasks, config.whole_episodes)
        return statistics, metrics | losses

    def _freshness_metrics(self, version: int) -> dict[str, Any]:
        versions = np.concatenate([batch["version"] for batch in self.batches.values()])
        slots = np.concatenate([batch["slot"] for batch in self.batches.values()])
        metrics: dict[str, Any] = {
            "max_lag": version - int(versions.min(initial=version)),
            "mean_lag": mean(version - versions),
            "dropped_rows": sum(self._config.process_group.gather(self.sampler.drops.dropped_rows)),
        }
        if self._settings.streams:
            own_slots = self.sampler.spec.slots
            counts = np.bincount(slots[slots < own_slots], minlength=own_slots)
            metrics["slot_shares"] = (counts / max(len(slots), 1)).round(6).tolist()
        return metrics

    # Between iterations.

    @property
    def steps(self) -> int:
        return self.checkpoint.state.progress.snapshot.steps(self.sampler.spec) * self._settings.ranks

    @property
    def replay_buffers(self) -> dict[str, ReplayBuffer]:
        return {name: agent.replay_buffer for name, agent in self.agents.items() if agent.replay_buffer}

    def graphs(self) -> dict[str, bytes]:
        """The policies as they travel to workers."""
        return {name: self.sampler.serialise(name, agent.policy) for name, agent in self.agents.items()}

    def onnx_files(self) -> dict[str, bytes | None]:
        """The policies as the run's folder keeps them."""
        for_file, spaces = self.sampler.serialiser.for_file, self.sampler.spaces.policies
        return {name: for_file(name, spaces[name], agent.policy) for name, agent in self.agents.items()}

    def policies_as_saved(self) -> dict[str, Any]:
        """To publish them as `rollmq eval` would from the run's folder."""
        spaces, files = self.sampler.spaces.policies, self.onnx_files()
        if all(files.values()):
            return {name: PolicyGraph(graph, spaces[name]) for name, graph in files.items() if graph}
        return {name: agent.policy for name, agent in self.agents.items()}

    def roll_back(self) -> None:
        """Undoes an iteration that did not end."""
        self._engine.load_agents(self.agents, self.checkpoint.tensors)
        self.sampler.rewind(self.checkpoint.state.progress)

    def withdraw_tasks(self, iterations_ago: int) -> None:
        """Rolls back, and takes back tasks that were published so many iterations ago and are in no batch yet."""
        if iterations_ago:
            state = self.checkpoint.state
            progress = _without_newest_tasks(state.progress, iterations_ago, self._settings.flush_every_iteration)
            self.checkpoint = replace(self.checkpoint, state=msgspec.structs.replace(state, progress=progress))
        self.roll_back()


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):  # as torch says it
            raise
        raise Error(
            f"The learner ran out of memory ({error!s:.200}). Lower --set hidden, --set minibatch or the batch's size."
        ) from error


def _log_size(subject: str, facts: NetworkFacts) -> None:
    count, megabytes = facts.parameters, facts.nbytes / 1e6
    size = f"{subject} has {count:,} parameters ({megabytes:,.{2 if megabytes < 10 else 0}f} MB)"
    if megabytes < LARGE_POLICY_MB:
        log.info("%s", size)
    else:
        log.warning(
            "%s, which makes updates slow, and every worker gets a copy at each iteration. Shrink large images, as "
            "with gymnasium.wrappers.ResizeObservation(env, (84, 84)), or choose a smaller network",
            size,
        )


def _without_newest_tasks(progress: SamplerProgress, count: int, flushes: bool) -> SamplerProgress:
    """Gives the last `count` orders that were issued ahead the tasks of the order before them."""
    ahead = list(progress.ahead[:-count])
    base = ahead[-1] if ahead else progress.last
    for number, order in enumerate(progress.ahead[-count:], 1):
        ahead.append(msgspec.structs.replace(order, tasks=base.tasks, flush_epoch=base.flush_epoch + number * flushes))
    return msgspec.structs.replace(progress, tasks=base.tasks, flush_epoch=ahead[-1].flush_epoch, ahead=tuple(ahead))
