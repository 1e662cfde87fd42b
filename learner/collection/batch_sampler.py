"""Publishing policies and tasks, and collecting batches: the learner's handle on a run. `rollmq.Sampler` wraps it."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from rollmq.learner.collection.batch_assembly import assemble
from rollmq.learner.collection.batch_warnings import BatchWarnings
from rollmq.learner.collection.collector import Collector
from rollmq.learner.collection.collector_thread import Submission
from rollmq.learner.collection.snapshot import DropCounters, SamplerProgress
from rollmq.learner.device_exactness import inexact_cause
from rollmq.learner.export.imported.weight_arrays import is_array_list
from rollmq.learner.export.serialiser import PolicySerialiser
from rollmq.learner.memory import SMALLER_BATCH, check_fit, order_needs
from rollmq.schemas.batch import Batch
from rollmq.schemas.errors import Error, UsageError, suggest
from rollmq.schemas.json_checks import as_tasks
from rollmq.schemas.policy_file import MLP_PREFIX, PolicyGraph
from rollmq.schemas.rows import PolicyLayouts
from rollmq.schemas.settings import DEFAULT_MAX_LAG
from rollmq.schemas.spaces.critic_only import check_keys
from rollmq.schemas.spaces.description import DEFAULT_POLICY, EnvSpaces
from rollmq.schemas.wire.orders import Order, Task
from rollmq.schemas.wire.stored_tasks import Stored, stored_form


@dataclass(frozen=True)
class BatchRequest:
    """What one batch is to hold. The fields are those of an order."""

    steps: int = 0  # for each slot
    episodes: int = 0
    deterministic: bool = False
    stream: int = 0
    max_lag: int = 0


@dataclass(frozen=True)
class _State:
    """It is replaced whole, so that Ctrl-C leaves either the old one or the new one."""

    progress: SamplerProgress
    policies: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the names of their graphs
    opponents: tuple[str, ...] = ()
    graphs: dict[str, bytes] = field(default_factory=dict)
    pending: tuple[Order, ...] = ()  # ordered, and not yet delivered
    must_rewind: bool = False  # whether the fleet may have gone past the snapshot when the first of them was given
    streaming: bool = False  # the last batch was a stream's, so the fleet runs on


class BatchSampler:
    def __init__(self, collector: Collector, progress: SamplerProgress, serialiser: PolicySerialiser) -> None:
        self.collector, self.serialiser = collector, serialiser
        self.settings, self.spec = collector.coordinator.settings, collector.coordinator.spec
        self.closed = False
        self._state = _State(progress)
        self._stored_tasks: list[tuple[tuple[Task, ...], Stored | None]] = []  # of the last request's orders
        last_order = max((history.position.order for history in progress.snapshot.histories.values()), default=0)
        self._order_numbers = itertools.count(last_order + 1)
        # A resumed run has met its agents before, and external ones may come at any time.
        patterns = {} if self.steps or self.settings.external else self.spec.agent_policies
        self._warnings = BatchWarnings(self.spec.info_keys, patterns)

    @property
    def spaces(self) -> EnvSpaces:
        """It waits until the first worker has built an env."""
        if (spaces := self.collector.coordinator.membership.spaces) is None:
            self._check_open()
            spaces = self.collector.wait(lambda: self.collector.coordinator.membership.spaces)
        return spaces

    @property
    def layouts(self) -> dict[str, PolicyLayouts]:
        return dict(zip(sorted(self.spaces.policies), self.collector.coordinator.membership.layouts, strict=True))

    @property
    def progress(self) -> SamplerProgress:
        return self._state.progress

    @property
    def steps(self) -> int:
        return self.progress.snapshot.steps(self.spec)

    @property
    def drops(self) -> DropCounters:
        return self.progress.snapshot.drops

    def note_inexact(self, cause: str) -> None:
        """Says why the run cannot be repeated bit for bit."""
        (exactness := self.collector.coordinator.exactness).note(cause)
        progress = msgspec.structs.replace(self.progress, inexact_causes=exactness.causes)
        self._state = replace(self._state, progress=progress)

    def rewind(self, progress: SamplerProgress) -> None:
        """Forgets all since `progress`. The next order takes the fleet back there."""
        self._state = replace(self._state, progress=progress, pending=(), must_rewind=True)

    def _check_open(self) -> None:
        if self.closed:
            raise Error("This Sampler is closed. Make a new one.")

    # Publishing.

    def publish(self, policy: Any = None, tasks: Any = None, *, opponents: Any = None) -> int:
        state, progress = self._state, self.progress
        if tasks is not None:
            progress = msgspec.structs.replace(progress, tasks=as_tasks(tasks), flush_epoch=progress.flush_epoch + 1)
        policies, opponent_names, graphs = dict(state.policies), state.opponents, dict(state.graphs)

        def add_graph(name: str, one: Any) -> str:
            key = secrets.token_hex(8)
            graphs[key] = self.serialise(name, one)
            return key

        for name, given in self._by_name(policy).items():
            for_each_task = isinstance(given, list | tuple) and not is_array_list(given)
            policies[name] = tuple(add_graph(name, one) for one in (given if for_each_task else [given]))
            if not policies[name]:
                raise UsageError("The list of policies is empty. Give one policy, or one for each task.")
        if opponents is not None:
            self._check_opponents(opponents)
            opponent_names = tuple("" if one is None else add_graph(DEFAULT_POLICY, one) for one in opponents)
        graphs = {name: graphs[name] for name in Order(0, policies=policies, opponents=opponent_names).graphs}
        progress = msgspec.structs.replace(progress, version=progress.version + 1)
        self._state = replace(state, progress=progress, policies=policies, opponents=opponent_names, graphs=graphs)
        return progress.version

    def serialise(self, name: str, policy: Any) -> bytes:
        if not isinstance(policy, PolicyGraph):  # a saved policy may act in an env that lacks its critic's keys
            check_keys([pair.observation for pair in self.spaces.policies.values()], self.spec.critic_only)
        policy = self.serialiser.imported(name, self.spaces.policies[name], policy)
        cause = inexact_cause(self.spec.worker_device, "--worker-device")
        if cause and not isinstance(policy, PolicyGraph):  # which is ONNX, and runs on the CPU
            self.note_inexact(cause)
        return self.serialiser.for_workers(name, self.spaces.policies[name], policy)

    def flush(self) -> None:
        progress = msgspec.structs.replace(self.progress, flush_epoch=self.progress.flush_epoch + 1)
        self._state = replace(self._state, progress=progress)

    def _by_name(self, policy: Any) -> Mapping[str, Any]:
        names = self.spec.policies.names
        if not isinstance(policy, Mapping):
            if policy is not None and len(names) > 1:
                raise UsageError(f"Agents are mapped to policies, so publish a dict with keys from {names}.")
            return {} if policy is None else {names[0]: policy}
        if any(hasattr(value, "shape") for value in policy.values()):
            raise UsageError(
                "That is a state_dict. Publish the module itself, whose structure workers need too, or an MLP's "
                "arrays as a list."
            )
        for name in policy.keys() - set(names):
            raise UsageError(f"No agent is mapped to a policy {name!r}. {suggest(str(name), names)}")
        return policy

    def _check_opponents(self, opponents: Any) -> None:
        if self.settings.external:
            raise UsageError("External simulators have no frozen opponents. Leave out `opponents`.")
        if not isinstance(opponents, list | tuple) or not self.spaces.multi_agent or self.spec.agent_policies:
            raise UsageError("Opponents are a list, for a PettingZoo env whose agents share one policy.")

    # Collecting.

    def request(self, steps: Any = None, episodes: Any = None, deterministic: bool = False) -> BatchRequest:
        """Checks a request for so many steps over all slots, or for so many whole episodes."""
        slots = self.spec.slots
        if (steps is None) == (episodes is None) or not _is_count(episodes if steps is None else steps, 1):
            raise UsageError("Call collect with either steps=N or episodes=N, where N is a whole number above 0.")
        if episodes and self.settings.external:
            raise UsageError("External simulators cannot be given a quota of episodes. Collect steps.")
        if steps and self.settings.streams:
            return replace(self.stream_request(steps), deterministic=bool(deterministic))
        if steps and steps % slots:
            raise UsageError(f"{steps} steps cannot be split evenly over {slots} slots. Ask for a multiple of {slots}.")
        return BatchRequest(int(steps or 0) // slots, int(episodes or 0), bool(deterministic))

    def stream_request(self, steps: Any = None, max_lag: Any = None) -> BatchRequest:
        settings = self.settings
        if settings.lag:
            raise UsageError("A stream follows no schedule, so it takes no `lag`. Bound its staleness with `max_lag`.")
        steps = settings.steps_per_batch if steps is None else steps
        if settings.pauses_clients:
            max_lag = 0
        elif max_lag is None:
            max_lag = DEFAULT_MAX_LAG if settings.max_lag is None else settings.max_lag
        if not (_is_count(steps, 1) and _is_count(max_lag, 0)):
            raise UsageError("A stream's `steps` is a whole number above 0, and its `max_lag` one from 0 up.")
        return BatchRequest(stream=int(steps), max_lag=int(max_lag))

    def collect(self, request: BatchRequest, timeout: float | None = None, ahead: int = 0) -> dict[str, Batch]:
        """A batch for each policy. `ahead` promises so many more requests like this one, which lets workers run on."""
        self._check_open()
        progress, lag = self.progress, self.settings.lag
        templates = progress.ahead + (self._order_template(request),) * (1 + max(lag, ahead) - len(progress.ahead))
        stored_tasks = self._store_tasks(templates)
        named = [
            msgspec.structs.replace(template, tasks_name=stored.name) if stored else template
            for template, stored in zip(templates, stored_tasks, strict=True)
        ]
        self._check_memory(Order(0, **vars(request)), len(templates) - 1)
        state = self._state = self._with_orders(named, request)
        graphs = progress.graphs | state.graphs | dict(filter(None, stored_tasks))
        submission = Submission(state.pending, graphs, progress.snapshot if state.must_rewind else None)
        finished = self.collector.collect(submission, timeout)

        batches, drops = {}, finished.drops
        after_flush = bool(request.episodes) or templates[0].flush_epoch != progress.last.flush_epoch
        for index, (name, layouts) in enumerate(self.layouts.items()):
            batches[name], dropped_rows = assemble(finished, index, layouts, after_flush)
            drops = drops.plus(DropCounters(dropped_rows=dropped_rows))
        still_ahead, exactness = templates[1 : 1 + lag], self.collector.coordinator.exactness
        progress = msgspec.structs.replace(
            progress,
            snapshot=progress.snapshot.after(finished.ends, drops),
            whole_batches=progress.whole_batches + bool(request.episodes),
            last=templates[0],
            ahead=still_ahead,
            graphs={name: graphs[name] for order in still_ahead for name in order.graphs},
            fingerprint=exactness.fingerprint,
            inexact_causes=exactness.causes,
        )
        self._state = replace(
            state, progress=progress, pending=state.pending[1:], must_rewind=False, streaming=bool(request.stream)
        )
        self._warnings.check(list(batches.values()), finished.drops.external_steps)
        return batches

    def _check_memory(self, order: Order, ahead: int) -> None:
        """Until the spaces are known it cannot tell. The first data message is checked in its place."""
        if layouts := self.collector.coordinator.membership.layouts:
            check_fit(order_needs(self.spec, layouts, order, ahead), SMALLER_BATCH)

    def _store_tasks(self, templates: Sequence[Order]) -> list[Stored | None]:
        """Each list is encoded once, however many batches have it."""
        known = {id(tasks): stored for tasks, stored in self._stored_tasks}
        for template in templates:
            if id(template.tasks) not in known:
                known[id(template.tasks)] = stored_form(template.tasks)
        self._stored_tasks = [(template.tasks, known[id(template.tasks)]) for template in templates]
        return [stored for _, stored in self._stored_tasks]

    def _order_template(self, request: BatchRequest) -> Order:
        """What has been published, as an order without a number or a quota."""
        state, progress, slots = self._state, self.progress, self.spec.slots
        if not request.episodes and len(progress.tasks) > slots > 0:
            raise UsageError(
                f"There are {len(progress.tasks)} tasks and {slots} slots, and when steps are counted each slot has "
                "one task. Raise --envs, or collect whole episodes (--episodes-per-iteration)."
            )
        for graphs in state.policies.values():
            if len(graphs) not in (1, len(progress.tasks)):
                raise UsageError(f"There are {len(graphs)} policies for {len(progress.tasks)} tasks. Give one each.")
        native = any(graph.startswith(MLP_PREFIX) for graph in state.graphs.values())
        published = progress.version, state.policies, state.opponents, progress.tasks, progress.flush_epoch
        return Order(0, *published, native=native)

    def _with_orders(self, templates: Sequence[Order], request: BatchRequest) -> _State:
        """The state with a pending order for each template. Orders that are pending already stay, if they still fit."""
        state, wanted = self._state, []
        for index, template in enumerate(templates):
            # Whole episodes need a flush before them and, as vector envs run on past their last one, another after.
            flushes = 2 * state.progress.whole_batches + (2 * index + 1 if request.episodes else 0)
            wanted.append(
                msgspec.structs.replace(template, flush_epoch=template.flush_epoch + flushes, **vars(request))
            )
        pending, must_rewind = state.pending, state.must_rewind or (state.streaming and not request.stream)
        changed = any(_numbered(new, old.number) != old for new, old in zip(wanted, pending, strict=False))
        if pending and (changed or self.collector.coordinator.failures.error):
            pending, must_rewind = (), True
        pending += tuple(_numbered(order, next(self._order_numbers)) for order in wanted[len(pending) :])
        return replace(state, pending=pending, must_rewind=must_rewind)


def _numbered(order: Order, number: int) -> Order:
    return msgspec.structs.replace(order, number=number)


def _is_count(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and value >= least
