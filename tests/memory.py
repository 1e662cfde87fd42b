"""The real coordinator, worker protocol and rollout loop, joined by a network in memory that misbehaves on demand."""

import itertools
import random
from dataclasses import dataclass

from rollmq._sampler import pace_of
from rollmq._settings import Paced
from rollmq.learner.coordinator import Coordinator, Rules
from rollmq.learner.ledger import first_border
from rollmq.learner.packing import Unpacker
from rollmq.learner.sampler import BaseSampler, Progress
from rollmq.schemas import messages
from rollmq.schemas.errors import Error
from rollmq.schemas.graphs import PACKED, OnnxNetwork
from rollmq.schemas.messages import Board, Broker, Death, Identity
from rollmq.workers import protocol
from rollmq.workers.factories import resolve
from rollmq.workers.pools import InlinePool
from rollmq.workers.pulse import Pulse
from rollmq.workers.rollout import Rollout

TICK = 0.1


@dataclass(frozen=True)
class Weather:
    """Chances: the first three for each message, the others for each tick."""

    drop: float = 0
    repeat: float = 0
    delay: float = 0
    crash: float = 0
    pause: float = 0
    join: float = 0
    shuffle: bool = False  # envs become ready in any sequence, and orders are cut into many fragments


STORM = Weather(drop=0.1, repeat=0.1, delay=0.2, crash=0.02, pause=0.01, join=0.02, shuffle=True)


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


class Fleet:
    """Stands in for the Collector, Redis, the broker and the supervisor."""

    def __init__(self, env, settings, workers, weather, seed):
        self.factory, self.settings, self.weather, self.rng = resolve(env, {}), settings, weather, random.Random(seed)
        self.now, self.mail, self.workers, self.paused, self.graphs = 0.0, [], {}, {}, {}
        self.names, self.notices, self.exits, self.crashes = itertools.count(), [], [], 0
        self.incarnations, self.unpack = itertools.count(), Unpacker("cpu", None)
        self.restart_learner(first_border(settings.spec()), None)
        for _ in range(workers):
            self.join()

    def restart_learner(self, border, spaces):
        rules = Rules(worker_timeout=2.0, replay=not self.settings.no_replay)
        self.coordinator = Coordinator(f"learner{next(self.incarnations)}", self.settings.spec(), rules, border, spaces)
        self.finished = {}

    def join(self, env=None, **identity):
        name, factory = f"w{next(self.names)}", resolve(env, {}) if env else self.factory

        def rollout(spec):
            pool = InlinePool(factory, spec, Pulse())
            return Rollout(spec, ShuffledPool(pool, self.rng) if self.weather.shuffle else pool)

        identity = Identity(name, "here", 0, **identity)
        self.workers[name] = protocol.Worker(identity, rollout, self.fetch)
        return name

    def fetch(self, name):
        if graph := self.graphs.get(name):
            return self.unpack(graph) if graph.startswith(PACKED) else OnnxNetwork(graph)

    def kill(self, name, noticed=True):
        self.crashes += 1
        del self.workers[name]
        if noticed:
            self.post("learner", messages.encode(Death(name, None, "died of SIGKILL")))

    def post(self, to, data):
        rng, weather = self.rng, self.weather
        for _ in range(0 if rng.random() < weather.drop else 1 + (rng.random() < weather.repeat)):
            self.mail.append((self.now + (rng.uniform(0, 1.5) if rng.random() < weather.delay else 0), to, data))
        return True

    def take(self, to):
        mine = [item for item in self.mail if item[1] == to and item[0] <= self.now]
        self.mail = [item for item in self.mail if (item[1] != to or item[0] > self.now) and item[0] > self.now - 9]
        return [data for _, _, data in sorted(mine, key=lambda item: item[0])]

    def tick(self):
        self.now += TICK
        self.stir()
        coordinator = self.coordinator
        coordinator.receive(Broker("front", "back"), self.now)
        for data in self.take("learner"):
            if isinstance(data, bytes):
                coordinator.receive(messages.decode(data), self.now)
            else:
                coordinator.accept(data, self.now)
        for message in coordinator.tick(self.now):
            for name in self.workers if isinstance(message, Board) else [message.worker]:
                self.post(name, messages.encode(message))
        self.finished |= {done.order.number: done for done in coordinator.ledger.finished}
        self.notices += coordinator.notices
        coordinator.ledger.finished.clear()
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
        if session := worker.session:
            for _ in range(self.rng.randint(1, 12) if self.weather.shuffle else 100):
                if not session.work(0 if self.weather.shuffle else 10, lambda: self.now * 4):
                    break
            if session.broker:
                session.send(lambda frames: self.post("learner", [bytes(frame) for frame in frames]))
            if report := session.report(self.now):
                self.post("learner", messages.encode(report))

    def stir(self):
        rng, weather, names = self.rng, self.weather, list(self.workers)
        if names and rng.random() < weather.crash:
            self.kill(rng.choice(names), noticed=rng.random() < 0.7)
            self.join()
        if names and rng.random() < weather.pause:
            self.paused[rng.choice(names)] = self.now + rng.uniform(0.5, 5)
        if len(names) < 5 and rng.random() < weather.join:
            self.join()

    def wait(self, result, order=-1, timeout=None):
        deadline = self.now + (timeout or 3000)
        while (found := result()) is None:
            if self.coordinator.error:
                raise self.coordinator.error
            if self.now > deadline:
                raise TimeoutError(f"no batch; notices: {self.notices[-3:]}")
            self.tick()
        return found

    def collect(self, orders, graphs, rewind_to, timeout):
        self.graphs = graphs
        for order in orders:
            self.coordinator.issue(order, rewind_to if order is orders[0] else None)
        return self.wait(lambda: self.finished.get(orders[0].number), timeout=timeout)


class MemorySampler(BaseSampler):
    """Like rollmq.Sampler, and a hundred times quicker to start. `fleet` is the handle for faults."""

    def __init__(self, env, workers=1, weather=None, chaos=0, **settings):
        self.fleet = Fleet(env, Paced(**settings), workers, weather or Weather(), chaos)
        super().__init__(self.fleet, Progress(self.fleet.coordinator.ledger.border), pace_of(self.fleet.settings))

    @property
    def tally(self):
        return self._progress.border.tally

    def restart_learner(self):
        """As a resume does: only the last border survives, and the fleet lives on."""
        self.fleet.restart_learner(self._progress.border, self._spaces)
        self._go_back(self._progress)


def fingerprint(batch):
    """Every byte of a batch, or of a dict of them, in a form that == compares."""
    if isinstance(batch, dict):
        return {name: fingerprint(one) for name, one in batch.items()}
    return {
        name: [(array.dtype.str, array.shape, array.tobytes()) for array in batch._column(name)[1]]
        for name in batch.keys()  # noqa: SIM118
    }
