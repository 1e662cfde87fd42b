"""Publishing and collecting: the learner's handle on a run."""

import itertools
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from rollmq.learner.assembly import assemble
from rollmq.learner.collector import Collector
from rollmq.learner.ledger import Border, Tally
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.graphs import Graph
from rollmq.schemas.jsonable import as_tasks
from rollmq.schemas.messages import EnvSpaces, Order, Task
from rollmq.schemas.spaces import show, to_gym


class Progress(msgspec.Struct, frozen=True):
    """The part of a sampler's state that a checkpoint keeps."""

    border: Border
    version: int = 0
    era: int = 0
    tasks: tuple[Task, ...] = ()


@dataclass(frozen=True)
class _State:
    """Replaced whole, so that Ctrl-C leaves either the old one or the new one."""

    progress: Progress
    policies: dict[str, tuple[str, ...]] = field(default_factory=dict)
    opponents: tuple[str, ...] = ()
    graphs: dict[str, bytes] = field(default_factory=dict)
    pending: tuple[Order, ...] = ()  # ordered, and not delivered
    rewinds: bool = False  # whether the fleet may have gone past the border when the first of them was given


class BaseSampler:
    def __init__(self, collector: Collector, progress: Progress) -> None:
        self._collector, self._spec = collector, collector.coordinator.spec
        self._state = _State(progress)
        self._numbers = itertools.count(1 + max(trail.position.order for trail in progress.border.trails.values()))
        self._exporters: dict[str, Any] = {}
        self._closed = False

    @property
    def observation_space(self) -> Any:
        """One env's, or one agent's. Where agents are mapped to policies, a dict with one for each policy."""
        return self._per_policy([to_gym(spaces.observation) for _, spaces in sorted(self._spaces.policies.items())])

    @property
    def action_space(self) -> Any:
        return self._per_policy([to_gym(spaces.action) for _, spaces in sorted(self._spaces.policies.items())])

    @property
    def version(self) -> int:
        return self._state.progress.version

    def publish(self, policy: Any = None, tasks: Any = None, *, opponents: Any = None) -> int:
        """Sets what later batches are sampled with, and returns the new version. What is left out stays as it was.

        `policy` is a torch module or a loaded policy; a list gives one to each task, and a dict one to each policy
        name. Publishing tasks ends all running episodes. `opponents` is a list of frozen policies, None standing for
        random play, which act for all of an episode's agents but one.
        """
        state, progress = self._state, self._state.progress
        if tasks is not None:
            progress = msgspec.structs.replace(progress, tasks=as_tasks(tasks), era=progress.era + 1)
        policies, rivals, graphs = dict(state.policies), state.opponents, dict(state.graphs)

        def add(name: str, one: Any) -> str:
            graphs[key := secrets.token_hex(8)] = self._graph(name, one)
            return key

        for name, given in self._by_name(policy).items():
            policies[name] = tuple(add(name, one) for one in (given if isinstance(given, list | tuple) else [given]))
            if not policies[name]:
                raise UsageError("The list of policies is empty. Give one policy, or one for each task.")
        if opponents is not None:
            if not isinstance(opponents, list | tuple) or not self._spaces.multi_agent or self._spec.agent_policies:
                raise UsageError("Opponents are a list, for a PettingZoo env whose agents share one policy.")
            rivals = tuple("" if one is None else add(self._spec.policy_names[0], one) for one in opponents)
        graphs = {name: graphs[name] for name in Order(0, policies=policies, opponents=rivals).graphs}
        progress = msgspec.structs.replace(progress, version=progress.version + 1)
        self._state = replace(state, progress=progress, policies=policies, opponents=rivals, graphs=graphs)
        return progress.version

    def flush(self) -> None:
        """Ends all running episodes, so that each slot's next row has `t == 0`."""
        progress = self._state.progress
        self._state = replace(self._state, progress=msgspec.structs.replace(progress, era=progress.era + 1))

    def collect(
        self,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        timeout: float | None = None,
        deterministic: bool = False,
    ) -> Any:
        """A batch of `steps` steps, the same number from each slot, or of `episodes` whole episodes.

        Where agents are mapped to policies, a dict with a batch for each policy. A call that is interrupted or times
        out leaves no mark: the next one gives what it would have given without it.
        """
        return self._collect(self._order(steps, episodes, deterministic), timeout)

    def _collect(self, wanted: Order, timeout: float | None = None, ahead: int = 0) -> Any:
        """`ahead` promises that so many more batches like this one will be asked for, which lets workers run on."""
        self._check_open()
        state, episodes = self._state, wanted.episodes
        pending, rewinds = state.pending, state.rewinds
        if pending and (_numbered(wanted, pending[0].number) != pending[0] or self._collector.coordinator.error):
            pending, rewinds = (), True
        pending += tuple(_numbered(wanted, next(self._numbers)) for _ in range(1 + ahead - len(pending)))
        state = self._state = replace(state, pending=pending, rewinds=rewinds)
        finished = self._collector.collect(pending, state.graphs, state.progress.border if rewinds else None, timeout)
        layouts = self._collector.coordinator.layouts
        parts = [assemble(finished.pieces, policy, bool(episodes)) for policy in range(len(layouts))]
        border = finished.border
        if dropped := sum(count for _, count in parts):
            border = Border(border.trails, border.tally.plus(Tally(dropped_rows=dropped)))
        # Vector envs run on past their last whole episode, so the next batch starts afresh.
        progress = msgspec.structs.replace(state.progress, border=border, era=wanted.era + bool(episodes))
        batches = self._per_policy([Batch(rows, layout) for (rows, _), layout in zip(parts, layouts, strict=True)])
        self._state = replace(state, progress=progress, pending=pending[1:], rewinds=False)
        return batches

    def _order(self, steps: Any, episodes: Any, deterministic: bool) -> Order:
        state, progress, slots = self._state, self._state.progress, self._spec.slots
        count = episodes if steps is None else steps
        if (steps is None) == (episodes is None) or not hasattr(count, "__index__") or count < 1:
            raise UsageError("Call collect with either steps=N or episodes=N, where N is a whole number above 0.")
        if steps and steps % slots:
            raise UsageError(f"{steps} steps cannot be split evenly over {slots} slots. Ask for a multiple of {slots}.")
        if steps and len(progress.tasks) > slots:
            raise UsageError(
                f"There are {len(progress.tasks)} tasks and {slots} slots, and when steps are counted each slot has "
                "one task. Raise --envs, or collect whole episodes (--episodes-per-iteration)."
            )
        for graphs in state.policies.values():
            if len(graphs) not in (1, len(progress.tasks)):
                raise UsageError(f"There are {len(graphs)} policies for {len(progress.tasks)} tasks. Give one each.")
        return Order(
            0,
            progress.version,
            state.policies,
            state.opponents,
            progress.tasks,
            progress.era + bool(episodes),
            int(steps or 0) // slots,
            int(episodes or 0),
            bool(deterministic),
        )

    @property
    def _spaces(self) -> EnvSpaces:
        if (spaces := self._collector.coordinator.spaces) is None:
            self._check_open()
            spaces = self._collector.wait(lambda: self._collector.coordinator.spaces)
        return spaces

    @property
    def _progress(self) -> Progress:
        return self._state.progress

    def _go_back(self, progress: Progress) -> None:
        """Forgets all since `progress`. The next order rewinds the fleet."""
        self._state = replace(self._state, progress=progress, pending=(), rewinds=True)

    def _check_open(self) -> None:
        if self._closed:
            raise Error("This Sampler is closed. Make a new one.")

    def _per_policy(self, values: list[Any]) -> Any:
        return dict(zip(self._spec.policy_names, values, strict=True)) if self._spec.agent_policies else values[0]

    def _by_name(self, policy: Any) -> Mapping[str, Any]:
        names = self._spec.policy_names
        if not isinstance(policy, Mapping):
            if policy is not None and len(names) > 1:
                raise UsageError(f"Agents are mapped to policies, so publish a dict with keys from {names}.")
            return {} if policy is None else {names[0]: policy}
        for name in policy.keys() - set(names):
            raise UsageError(f"No agent is mapped to a policy {name!r}. {suggest(str(name), names)}")
        return policy

    def _graph(self, name: str, policy: Any) -> bytes:
        spaces = self._spaces.policies[name]
        if isinstance(policy, Graph):
            if policy._spaces != spaces:
                theirs, ours = (show(EnvSpaces({name: pair})) for pair in (policy._spaces, spaces))
                raise UsageError(f"The policy was made for other spaces. It has {theirs}; the env has {ours}.")
            return policy._data
        if name not in self._exporters:
            from rollmq.learner.export import Exporter  # torch is needed only now

            self._exporters[name] = Exporter(spaces)
        return self._exporters[name](policy)


def _numbered(order: Order, number: int) -> Order:
    return msgspec.structs.replace(order, number=number)
