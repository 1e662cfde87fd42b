"""Plays a fresh env alone, and then beside another in the same process. Its rows differ if the two share state."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from rollmq.schemas.errors import EnvError
from rollmq.schemas.wire.orders import Lease, Order, Position, Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.factory import Factory
from rollmq.workers.envs.handle import EnvObserver
from rollmq.workers.envs.pools import InlinePool
from rollmq.workers.rollout.loop import Rollout
from rollmq.workers.supervision.watchdog import RESET, STEP, Watchdog
from rollmq.workers.user_code.shared_state import Trial

STEPS = (1, 3, 4, 8, 16, 32, 64, 128, 256, 512, 1024)  # of each order in turn


def try_copies(
    factory: Factory, spec: RunSpec, watchdog: Watchdog, tasks: Sequence[Task], seconds: float = 0.2
) -> Trial:
    """The first copy plays for about `seconds`, and the others as many steps."""

    def trace(copies: int, orders: Iterable[int]) -> list[tuple]:
        with _global_generators_kept():
            return play(InlinePool(factory, spec, watchdog, _Seeder()), spec, tasks, copies, orders)

    try:
        alone = trace(1, within(seconds))
        if trace(1, STEPS[: len(alone)]) != alone:
            return Trial(None)
    except EnvError:
        return Trial(None)
    try:
        return Trial(trace(2, STEPS[: len(alone)]) != alone, episodes_ended=min(alone[-1][0]) > 0)
    except EnvError:
        return Trial(True)


def within(seconds: float) -> Iterator[int]:
    yield from STEPS[:2]
    deadline = time.monotonic() + seconds / 2  # the last order takes as long as all before it
    yield from itertools.takewhile(lambda _: time.monotonic() < deadline, STEPS[2:])


def play(pool: InlinePool, spec: RunSpec, tasks: Sequence[Task], copies: int, orders: Iterable[int]) -> list[tuple]:
    """With random actions. Returns the first copy's episode numbers and checksums after each order."""
    reseed_steps = 2 * sum(STEPS) if spec.reseed_steps else 0  # some envs repeat only if every reset has a seed
    spec = replace(spec, slots=2 * spec.instance_size, reseed_steps=reseed_steps, rank=0, ranks=1)
    trace = []
    with contextlib.closing(Rollout(spec, pool)) as rollout:
        leases = rollout.leases
        for number, steps in enumerate(orders):
            if number < copies:  # the second comes a step late, as copies in lockstep may write the same values
                leases.open([Lease(spec.instances[number], number, Position())])
            order, fragments = Order(number, tasks=tuple(tasks), steps=steps), []
            for _ in turns(rollout, order):
                fragments += [one for cut in rollout.cut() for one in cut.fragments if not one.slot]
                for failure in leases.failures.values():
                    raise EnvError(f"The env of slot {failure.slot} {failure.summary}", traceback=failure.traceback)
            trace.append((fragments[-1].end.episodes, fragments[-1].log_segment.checksums))
    return trace


def turns(rollout: Rollout, order: Order) -> Iterator[None]:
    """Plays the order with random actions. After each turn, the caller cuts and checks failures."""
    while rollout.leases.building or rollout.owes(order):
        if not rollout.leases.building:
            rollout.begin(order, {})
        rollout.run(0.1)
        yield


class _Seeder(EnvObserver):
    """Seeds the global generators for each call. Sharing those spoils repeatability, and yet the rows are valid."""

    def built(self, slot: int, env: Any, calls: list[Any], replayable: bool, seconds: float) -> None:
        seeds = itertools.count(1_000_000 if slot else 1)

        def seeded(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
            def run(argument: Any) -> Any:
                _seed(next(seeds))
                return call(argument)

            return run

        calls[RESET], calls[STEP] = seeded(calls[RESET]), seeded(calls[STEP])


def _seed(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    states = np.random.get_state(), random.getstate()
    _seed(0)
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
