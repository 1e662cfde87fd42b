"""Publishing and collecting: the learner's handle on a run."""

import itertools
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from rollmq.learner.assembly import assemble
from rollmq.learner.collector import Collector
from rollmq.learner.ledger import Border, Tally
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.graphs import Graph
from rollmq.schemas.jsonable import as_tasks
from rollmq.schemas.messages import BLOCK, EnvSpaces, Order, RunSpec, Spaces, Task
from rollmq.schemas.rows import Layouts
from rollmq.schemas.spaces import show, to_gym

log = logging.getLogger("rollmq")

DEFAULT_MAX_LAG = 4


class Progress(msgspec.Struct, frozen=True):
    """The part of a sampler's state that a checkpoint keeps. Terms are an order without a number or a quota."""

    border: Border
    version: int = 0
    era: int = 0
    tasks: tuple[Task, ...] = ()
    whole_batches: int = 0  # of episodes; each has eras of its own
    last: Order = Order(0)  # the terms of the last batch
    ahead: tuple[Order, ...] = ()  # under a lag, those of the next ones
    graphs: dict[str, bytes] = {}  # that they name


@dataclass(frozen=True)
class Quota:
    """What one batch is to hold; the fields are the order's."""

    steps: int = 0
    episodes: int = 0
    deterministic: bool = False
    stream: int = 0
    max_lag: int = 0


@dataclass(frozen=True)
class _State:
    """Replaced whole, so that Ctrl-C leaves either the old one or the new one."""

    progress: Progress
    policies: dict[str, tuple[str, ...]] = field(default_factory=dict)
    opponents: tuple[str, ...] = ()
    graphs: dict[str, bytes] = field(default_factory=dict)
    pending: tuple[Order, ...] = ()  # ordered, and not delivered
    rewinds: bool = False  # whether the fleet may have gone past the border when the first of them was given
    flowing: bool = False  # the last batch was a stream's, so the fleet runs on


@dataclass(frozen=True)
class Pace:
    """How sampling keeps time with learning."""

    lag: int = 0
    stream: bool = False
    max_lag: int = DEFAULT_MAX_LAG
    batch_steps: int = 0  # of a batch whose size is not given
    external: bool = False


class BaseSampler:
    def __init__(self, collector: Collector, progress: Progress, pace: Pace) -> None:
        self._collector, self._spec, self._pace = collector, collector.coordinator.spec, pace
        self._state = _State(progress)
        self._numbers = itertools.count(1 + max((t.position.order for t in progress.border.trails.values()), default=0))
        self._encoders: dict[str, Callable[[Any], bytes]] = {}
        self._unseen_keys = set(self._spec.info_keys)
        self._outside_made = self._outside_kept = 0
        self._judge_at = 20
        self._closed = False

    @property
    def observation_space(self) -> Any:
        """One env's, or one agent's. Where agents are mapped to policies, a dict with one for each policy."""
        return self._spec.per_policy(
            [to_gym(spaces.observation) for _, spaces in sorted(self._spaces.policies.items())]
        )

    @property
    def action_space(self) -> Any:
        return self._spec.per_policy([to_gym(spaces.action) for _, spaces in sorted(self._spaces.policies.items())])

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
            if self._pace.external:
                raise UsageError("Outside simulators have no frozen opponents. Leave out `opponents`.")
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
        out leaves no mark: the next one gives what it would have given without it. With `lag=K`, what was published
        takes effect K batches later.
        """
        return self._collect(self._quota(steps, episodes, deterministic), timeout)

    def stream(
        self, steps: int | None = None, *, max_lag: int | None = None, timeout: float | None = None
    ) -> Iterator[Any]:
        """Batches without end, each of at least `steps` steps from whichever slots are quickest.

        Envs run on between batches, and take up what is published when the next one is asked for. Rows that are more
        than `max_lag` versions old by then, or that belong to earlier tasks, are dropped and counted.
        """
        quota = self._stream_quota(steps, max_lag)
        return (self._collect(quota, timeout) for _ in itertools.count())

    @property
    def dropped_rows(self) -> int:
        """Made and not delivered, so far."""
        return self._progress.border.tally.dropped_rows

    def _stream_quota(self, steps: Any, max_lag: Any) -> Quota:
        if self._pace.lag:
            raise UsageError("A stream follows no schedule, so it takes no `lag`. Bound its staleness with `max_lag`.")
        steps = self._pace.batch_steps if steps is None else steps
        max_lag = self._pace.max_lag if max_lag is None or self._spec.pause else max_lag
        if not (_is_count(steps, 1) and _is_count(max_lag, 0)):
            raise UsageError("A stream's `steps` is a whole number above 0, and its `max_lag` one from 0 up.")
        return Quota(stream=int(steps), max_lag=int(max_lag))

    def _quota(self, steps: Any, episodes: Any = None, deterministic: bool = False) -> Quota:
        slots = self._spec.slots
        if (steps is None) == (episodes is None) or not _is_count(episodes if steps is None else steps, 1):
            raise UsageError("Call collect with either steps=N or episodes=N, where N is a whole number above 0.")
        if episodes and self._pace.external:
            raise UsageError("Outside simulators cannot be given a quota of episodes. Collect steps.")
        if steps and self._pace.stream:
            return replace(self._stream_quota(steps, None), deterministic=bool(deterministic))
        if steps and steps % slots:
            raise UsageError(f"{steps} steps cannot be split evenly over {slots} slots. Ask for a multiple of {slots}.")
        return Quota(int(steps or 0) // slots, int(episodes or 0), bool(deterministic))

    def _terms(self, quota: Quota) -> Order:
        state, progress, slots = self._state, self._state.progress, self._spec.slots
        if not quota.episodes and len(progress.tasks) > slots > 0:
            raise UsageError(
                f"There are {len(progress.tasks)} tasks and {slots} slots, and when steps are counted each slot has "
                "one task. Raise --envs, or collect whole episodes (--episodes-per-iteration)."
            )
        for graphs in state.policies.values():
            if len(graphs) not in (1, len(progress.tasks)):
                raise UsageError(f"There are {len(graphs)} policies for {len(progress.tasks)} tasks. Give one each.")
        return Order(0, progress.version, state.policies, state.opponents, progress.tasks, progress.era)

    def _collect(self, quota: Quota, timeout: float | None = None, ahead: int = 0) -> Any:
        """`ahead` promises that so many more batches like this one will be asked for, which lets workers run on."""
        self._check_open()
        state, progress, lag = self._state, self._state.progress, self._pace.lag
        terms = progress.ahead + (self._terms(quota),) * (1 + max(lag, ahead) - len(progress.ahead))
        # Whole episodes need a flush before them and, as vector envs run on past their last one, another after.
        whole = bool(quota.episodes)
        wanted = [
            msgspec.structs.replace(one, era=one.era + 2 * (progress.whole_batches + i * whole) + whole, **vars(quota))
            for i, one in enumerate(terms)
        ]
        pending, rewinds = state.pending, state.rewinds or (state.flowing and not quota.stream)
        changed = any(_numbered(new, old.number) != old for new, old in zip(wanted, pending, strict=False))
        if pending and (changed or self._collector.coordinator.error):
            pending, rewinds = (), True
        pending += tuple(_numbered(order, next(self._numbers)) for order in wanted[len(pending) :])
        state = self._state = replace(state, pending=pending, rewinds=rewinds)
        graphs = progress.graphs | state.graphs
        finished = self._collector.collect(pending, graphs, progress.border if rewinds else None, timeout)
        parts = [assemble(finished, *pair) for pair in enumerate(self._collector.coordinator.layouts)]
        kept = terms[1 : 1 + lag]
        progress = msgspec.structs.replace(
            progress,
            border=Border(
                progress.border.trails | finished.ends,
                progress.border.tally.plus(finished.tally).plus(Tally(sum(dropped for _, dropped in parts))),
            ),
            whole_batches=progress.whole_batches + whole,
            last=terms[0],
            ahead=kept,
            graphs={name: graphs[name] for one in kept for name in one.graphs},
        )
        self._state = replace(state, progress=progress, pending=pending[1:], rewinds=False, flowing=bool(quota.stream))
        self._note_unseen_keys(batches := [batch for batch, _ in parts])
        if finished.tally.outside_steps:
            self._note_outside(finished.tally.outside_steps, batches)
        return self._spec.per_policy(batches)

    def _note_outside(self, made: int, batches: list[Batch]) -> None:
        """Workers, or quick clients, may fill batches faster than a slow client ends a step."""
        self._outside_made += made
        self._outside_kept += sum(int((batch["slot"] >= BLOCK).sum()) for batch in batches)
        if self._outside_made >= self._judge_at:
            if 2 * self._outside_kept < self._outside_made:
                log.warning(
                    "Only %d of %d steps from outside simulators were fresh enough to use. Raise --batch-steps, "
                    "run fewer workers beside them, or stream with a higher --max-lag",
                    self._outside_kept,
                    self._outside_made,
                )
            self._judge_at *= 10

    def _note_unseen_keys(self, batches: list[Batch]) -> None:
        """A key may come only with an episode's last step, so judgement waits for one."""
        self._unseen_keys = {key for key in self._unseen_keys if all(np.isnan(b[key]).all() for b in batches)}
        if self._unseen_keys and any((batch["terminated"] | batch["truncated"]).any() for batch in batches):
            log.warning("No step's info has held %s so far. Check --info-key", ", ".join(sorted(self._unseen_keys)))
            self._unseen_keys = set()

    @property
    def _spaces(self) -> EnvSpaces:
        if (spaces := self._collector.coordinator.spaces) is None:
            self._check_open()
            spaces = self._collector.wait(lambda: self._collector.coordinator.spaces)
        return spaces

    @property
    def _layouts(self) -> dict[str, Layouts]:
        return dict(zip(sorted(self._spaces.policies), self._collector.coordinator.layouts, strict=True))

    @property
    def _progress(self) -> Progress:
        return self._state.progress

    @property
    def _steps(self) -> int:
        return self._progress.border.steps(self._spec)

    def _go_back(self, progress: Progress) -> None:
        """Forgets all since `progress`. The next order rewinds the fleet."""
        self._state = replace(self._state, progress=progress, pending=(), rewinds=True)

    def _check_open(self) -> None:
        if self._closed:
            raise Error("This Sampler is closed. Make a new one.")

    def _by_name(self, policy: Any) -> Mapping[str, Any]:
        names = self._spec.policy_names
        if not isinstance(policy, Mapping):
            if policy is not None and len(names) > 1:
                raise UsageError(f"Agents are mapped to policies, so publish a dict with keys from {names}.")
            return {} if policy is None else {names[0]: policy}
        if any(hasattr(value, "shape") for value in policy.values()):
            raise UsageError("That is a state_dict. Publish the module itself, whose structure workers need too.")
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
        if name not in self._encoders:
            self._encoders[name] = _encoder(spaces, self._spec)
        return self._encoders[name](policy)


def _encoder(spaces: Spaces, spec: RunSpec) -> Callable[[Any], bytes]:
    """Torch is needed only now."""
    if spec.worker_device:
        from rollmq.learner.packing import Packer

        return Packer(spaces, spec)
    from rollmq.learner.export import Exporter

    return Exporter(spaces)


def _numbered(order: Order, number: int) -> Order:
    return msgspec.structs.replace(order, number=number)


def _is_count(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and value >= least
