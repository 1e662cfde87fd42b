"""The real coordinator, worker protocol and rollout loop, joined by a network in memory that misbehaves on demand."""

import collections
import itertools
import random
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import msgspec

import rollmq
from rollmq._api.startup import fingerprint_of
from rollmq._config.loading import check_env
from rollmq._config.per_command_settings import SamplerSettings
from rollmq._config.saved import importable_name
from rollmq.learner.collection.batch_sampler import BatchSampler
from rollmq.learner.collection.control_link import Endpoint, LiveStatus
from rollmq.learner.collection.coordinator import Coordinator
from rollmq.learner.collection.deadline import Deadline
from rollmq.learner.collection.fleet.membership import LearnerIdentity
from rollmq.learner.collection.fleet.status import waiting
from rollmq.learner.collection.snapshot import SamplerProgress, initial_snapshot
from rollmq.learner.events.event import as_event
from rollmq.learner.export.serialiser import PolicySerialiser
from rollmq.learner.export.torch_serialisation import TorchDeserialiser
from rollmq.learner.recovery.crash_folder import CrashFolder
from rollmq.learner.stepping.stepper import Stepper
from rollmq.native import kernels_version
from rollmq.schemas.env_arguments import left_out
from rollmq.schemas.errors import Error
from rollmq.schemas.policy_file import TORCH_PREFIX
from rollmq.schemas.wire import messages
from rollmq.schemas.wire.messages import Broker, Death, Identity, RunState
from rollmq.schemas.wire.run_spec import SPEC_REVISION
from rollmq.schemas.wire.step_messages import STEP_PROTOCOL
from rollmq.workers import protocol
from rollmq.workers.envs.factory import resolve
from rollmq.workers.envs.handle import NO_OBSERVER
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.inference.loading import load_network
from rollmq.workers.rollout import fast_path, loop
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.stepping.server import StepServer
from rollmq.workers.supervision.watchdog import Watchdog
from rollmq.workers.user_code.importing import find_policy_factory
from rollmq.workers.user_code.shared_state import StateWatch
from rollmq.workers.user_code.side_by_side import try_copies

TICK = 0.1
MAX_SLOWED_TURNS = 5
COMMANDS = {"worker": "rollmq worker", "broker": "rollmq broker"}


@dataclass(frozen=True)
class Faults:
    """Chances: the first three for each message, the next three for each tick, and the last for each worker."""

    drop: float = 0
    repeat: float = 0
    delay: float = 0
    crash: float = 0
    pause: float = 0
    join: float = 0
    # A worker whose envs become ready in any sequence, which keeps it in the general loop. Above 0, the other workers
    # are slowed too, to a few turns at a time, so that every order is cut into many fragments.
    shuffle: float = 0


STORM = Faults(drop=0.1, repeat=0.1, delay=0.2, crash=0.02, pause=0.01, join=0.02, shuffle=0.5)


class ShuffledPool:
    """Gives back results late and out of sequence, as threads and processes do."""

    def __init__(self, inner, rng):
        self.inner, self.rng, self.held = inner, rng, []

    def submit(self, call, calls):
        self.held += [(call, pair) for pair in calls]

    def results(self, wait):
        self.rng.shuffle(self.held)
        count = self.rng.randint(0, len(self.held))
        due, self.held = self.held[:count], self.held[count:]
        for call, pair in due:
            self.inner.submit(call, [pair])
            yield from self.inner.results(0)

    def close(self, slots):
        slots = list(slots)
        self.held = [item for item in self.held if item[1][0].slot not in slots]
        self.inner.close(slots)

    def inspect(self, tasks):
        return self.inner.inspect(tasks)


class SlowedRollout(Rollout):
    """An inline worker's rollout that makes only a few turns in a call. `events` counts what meets the fast path."""

    def __init__(self, spec, pool, rng, events):
        super().__init__(spec, pool)
        self._rng, self._events, self._fast_order = rng, events, None

    def run(self, seconds, credit):
        # The clock moves by one whenever it is read, which the fast path does once in each turn.
        real, loop.time = loop.time, SimpleNamespace(monotonic=itertools.count().__next__)
        fast_path.time = loop.time
        try:
            super().run(seconds and self._rng.randint(0, MAX_SLOWED_TURNS - 1), credit)
        finally:
            loop.time = fast_path.time = real

    @property
    def cut_due(self):
        return super().cut_due or self._rng.random() < 0.2

    @property
    def inside_fast_order(self):
        return self.working and self._fast_order is self.order

    def _take_fast_path(self, instances, deadline, max_steps):
        steps, self._fast_order = super()._take_fast_path(instances, deadline, max_steps), self.order
        self._events["several turns in a call"] += steps > len(instances)
        return steps

    def cut(self):
        self._events["cut in mid-order"] += self.inside_fast_order
        return super().cut()


def is_inside_fast_order(worker):
    return getattr(getattr(worker.session, "source", None), "inside_fast_order", False)


class Fleet:
    """Stands in for the collector, Redis, the broker and the supervisor."""

    def __init__(self, env, settings, workers, faults, seed, make_policy=None, video="", watch=False):
        self.watch = watch  # for state that envs share, which most tests' envs do on purpose
        self.factory = replace(
            resolve(env, {}, wrappers=settings.wrappers), objects=left_out(settings.env_args), video=video
        )
        self.settings, self.faults, self.rng = settings, faults, random.Random(seed)
        self.now, self.in_flight, self.workers, self.paused, self.graphs = 0.0, [], {}, {}, {}
        self.names, self.notices, self.exits, self.crashes = itertools.count(), [], [], 0
        self.incarnations, self.deserialise = (
            itertools.count(),
            TorchDeserialiser("cpu", find_policy_factory(make_policy)),
        )
        self.broker = Broker("front", "back", relay=("relay front", "relay back"))
        self.status, self.fast_path_events = LiveStatus(), collections.Counter()
        self.restart_learner(SamplerProgress(initial_snapshot(settings.spec())), None)
        for _ in range(workers):
            self.join()

    def restart_learner(self, progress, spaces, **identity):
        learner = LearnerIdentity(f"learner{next(self.incarnations)}", **identity)
        self.coordinator = Coordinator(learner, replace(self.settings, worker_timeout=2.0), progress, spaces)
        self.finished = {}

    def join(self, env=None, **identity):
        name, wrappers = f"w{next(self.names)}", identity.setdefault("wrappers", self.settings.wrappers)
        factory = resolve(env, {}, local=False, wrappers=wrappers) if env else self.factory

        def rollout(spec):
            trial = partial(try_copies, factory, msgspec.structs.replace(spec, stepped=False), Watchdog())
            watch = StateWatch(factory, spec, trial) if self.watch else None
            pool = InlinePool(factory, spec, Watchdog(), watch or NO_OBSERVER)
            if spec.stepped:
                return StepServer(spec, ShuffledPool(pool, self.rng) if self.faults.shuffle else pool)
            if not self.faults.shuffle:
                return Rollout(spec, pool)
            if self.rng.random() < self.faults.shuffle:
                return Rollout(spec, ShuffledPool(pool, self.rng))
            return SlowedRollout(spec, pool, self.rng, self.fast_path_events)

        current = {"kernels": kernels_version(), "spec_revision": SPEC_REVISION, "step_protocol": STEP_PROTOCOL}
        identity = Identity(name, "here", 0, **current | identity)
        self.workers[name] = protocol.Worker(identity, rollout, self.fetch, lambda name: self.graphs.get(name))
        return name

    def fetch(self, name):
        if graph := self.graphs.get(name):
            return self.deserialise(graph) if graph.startswith(TORCH_PREFIX) else load_network(graph)

    def kill(self, name, noticed=True):
        self.crashes += 1
        self.fast_path_events["killed in mid-order"] += is_inside_fast_order(self.workers.pop(name))
        if noticed:
            self.post("learner", messages.encode(Death(name, None, "died of SIGKILL")))

    def post(self, to, data):
        rng, faults = self.rng, self.faults
        for _ in range(0 if rng.random() < faults.drop else 1 + (rng.random() < faults.repeat)):
            self.in_flight.append((self.now + (rng.uniform(0, 1.5) if rng.random() < faults.delay else 0), to, data))
        return True

    def take(self, to):
        mine = [item for item in self.in_flight if item[1] == to and item[0] <= self.now]
        self.in_flight = [
            item for item in self.in_flight if (item[1] != to or item[0] > self.now) and item[0] > self.now - 9
        ]
        return [data for _, _, data in sorted(mine, key=lambda item: item[0])]

    def tick(self):
        self.now += TICK
        self.inject_faults()
        coordinator = self.coordinator
        coordinator.receive(self.broker, self.now)
        for data in self.take("learner"):
            if isinstance(data, bytes):
                coordinator.receive(messages.decode(data), self.now)
            else:
                coordinator.accept(data, self.now)
        for message in coordinator.tick(self.now):
            for name in self.workers if isinstance(message, RunState) else [message.worker]:
                self.post(name, messages.encode(message))
        self.finished |= {done.order.number: done for done in coordinator.order_tracker.finished}
        events = [as_event(notice) for notice in coordinator.notices]
        self.notices += [event.text for event in events if event.warning]
        self.status.events.extend(events)
        coordinator.order_tracker.finished.clear()
        coordinator.notices.clear()
        for name in [name for name in self.workers if self.paused.get(name, 0) <= self.now]:
            try:
                self.serve(name, self.workers[name])
            except Error as error:
                self.exits.append(error)
                self.workers.pop(name).end()

    def serve(self, name, worker):
        for data in self.take(name):
            worker.receive(messages.decode(data))
        if isinstance(session := worker.session, protocol.StepSession):
            self.answer(name, session)
            if not (session.server.answering or session.server.building):
                session.server.inspect()
            if report := session.report(self.now):
                self.post("learner", messages.encode(report))
        elif session:
            if isinstance(session.source, SlowedRollout):
                calls, seconds = self.rng.randint(1, 2), 10
            else:
                calls, seconds = (self.rng.randint(1, 12), 0) if self.faults.shuffle else (100, 10)
            for _ in range(calls):
                if not session.work(seconds, lambda: self.now * 4):
                    break
            if session.outbox.choose_broker(session.run_state.brokers):
                session.outbox.send(lambda frames: self.post("learner", [bytes(frame) for frame in frames]))
            if report := session.report(self.now):
                self.post("learner", messages.encode(report))

    def answer(self, name, session):
        replies = [session.take(data) for data in self.take(f"{name} requests")]
        for _ in range(self.rng.randint(1, 3000) if self.faults.shuffle else 1_000_000):
            if session.server.answering or session.server.building:
                replies.append(session.work(0, lambda: self.now))
            else:
                break
        for reply in filter(None, replies):
            self.post("caller", (name, reply))

    def inject_faults(self):
        rng, faults, names = self.rng, self.faults, list(self.workers)
        # The fast path ends its orders so soon that a crash at random would rarely meet one.
        targets = [name for name in names if is_inside_fast_order(self.workers[name])]
        if names and rng.random() < faults.crash * (5 if targets else 1):
            self.kill(rng.choice(targets or names), noticed=rng.random() < 0.7)
            self.join()
        if names and rng.random() < faults.pause:
            self.paused[rng.choice(names)] = self.now + rng.uniform(0.5, 5)
        if len(names) < 5 and rng.random() < faults.join:
            self.join()

    def wait(self, result, order=-1, timeout=None, pause=None):
        give_up_at = self.now + (timeout or 3000)
        deadline = Deadline(self.coordinator.settings, self.coordinator.progress, self.now)
        while (found := result()) is None:
            if self.coordinator.failures.error:
                raise self.coordinator.failures.error
            deadline.check(self.now, *waiting(self.coordinator, COMMANDS, self.now)[:2])
            if self.now > give_up_at:
                raise TimeoutError(f"no batch; notices: {self.notices[-3:]}")
            (pause or self.tick)()
        return found

    def collect(self, submission, timeout):
        (first, *later), self.graphs, rewind_to = submission
        self.coordinator.issue(first, rewind_to)
        for order in later:
            self.coordinator.issue(order)
        return self.wait(lambda: self.finished.get(first.number), timeout=timeout)


class MemoryLink:
    """Stands in for the sockets of a vector env. Time passes while no reply comes, and under faults also at random."""

    def __init__(self, fleet):
        self.fleet = fleet

    def connect(self, brokers):
        pass

    def send(self, worker, data):
        self.fleet.post(f"{worker} requests", data)

    def receive(self, wait):
        fleet = self.fleet
        for name, worker in fleet.workers.items():
            if worker.session and fleet.paused.get(name, 0) <= fleet.now:
                fleet.answer(name, worker.session)
        if not (replies := fleet.take("caller")) or (fleet.faults.crash and fleet.rng.random() < 0.1):
            fleet.tick()
        return replies


class MemorySampler(rollmq.Sampler):
    """Like rollmq.Sampler, and a hundred times quicker to start. `fleet` is the handle for faults."""

    def __init__(self, env, workers=1, faults=None, fault_seed=0, watch=False, **settings):
        self.fleet = Fleet(env, SamplerSettings(**settings), workers, faults or Faults(), fault_seed, watch=watch)
        coordinator = self.fleet.coordinator
        progress = SamplerProgress(coordinator.order_tracker.snapshot)
        self._sampler = BatchSampler(self.fleet, progress, PolicySerialiser(coordinator.settings, load_network))

    @property
    def drops(self):
        return self._sampler.drops

    @property
    def inexact_reasons(self):
        return self._sampler.progress.inexact_reasons

    def restart_learner(self):
        """As a resume does: only the last snapshot survives, and the fleet lives on."""
        self.fleet.restart_learner(self._sampler.progress, self._sampler.spaces)
        self._sampler.rewind(self._sampler.progress)


class StartedInMemory:
    """Stands in for `StartedSampler`, through which `train`, `Sampler` and the commands start their fleet."""

    endpoint = Endpoint("redis://memory.invalid", "redis://memory.invalid", "default")
    gateway_addresses = ()

    def __init__(
        self, env, settings, *, make_policy=None, policy_args=None, resumed=None, video="", evaluation=None, folder=None
    ):
        check_env(env, settings)
        assert env is not None and not settings.external, "a fleet in memory has its own env, and no gateway"
        make_policy = make_policy if settings.worker_device else None
        self.fleet = Fleet(env, settings, settings.workers or 1, Faults(), 0, make_policy, video)
        progress = resumed.progress if resumed else SamplerProgress(self.fleet.coordinator.order_tracker.snapshot)
        self.fleet.restart_learner(progress, resumed and resumed.spaces, fingerprint=fingerprint_of(env, settings))
        self.fleet.coordinator.failures.crashes.save = CrashFolder(importable_name(env), folder).save
        self.sampler = BatchSampler(self.fleet, progress, PolicySerialiser(settings, load_network, policy_args))
        self.stepper = None
        if settings.spec().stepped:
            self.stepper = Stepper(self.fleet, MemoryLink(self.fleet), lambda: self.fleet.now)
        beside = evaluation and StartedInMemory(env, evaluation, make_policy=make_policy, policy_args=policy_args)
        self.evaluation_sampler = beside and beside.sampler

    def close(self):
        self.sampler.closed = True
        if self.stepper:
            self.stepper.closed = True
        for worker in self.fleet.workers.values():
            worker.end()

    def __enter__(self):
        return self.sampler

    def __exit__(self, *_):
        self.close()


def settle(sampler, ticks=10):
    """Lets the fleet run on while the learner asks for nothing."""
    for _ in range(ticks):
        sampler.fleet.tick()


def fingerprint(batch):
    """Every byte of a batch, or of a dict of them, in a form that == compares."""
    if isinstance(batch, dict):
        return {name: fingerprint(one) for name, one in batch.items()}
    return {
        name: [(array.dtype.str, array.shape, array.tobytes()) for array in batch._column(name)[1]]
        for name in batch.keys()  # noqa: SIM118
    }
