"""A leased env object as the rollout loop sees it: its place in its history, its quota, and its resets.

A subclass for each kind of env turns that env's results into entries of the tables.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.messages import Lease, Order, Position, Reset, RunSpec
from rollmq.schemas.spaces import Arrays
from rollmq.workers.adapters import Facts
from rollmq.workers.noise import episode_seed
from rollmq.workers.script import Script, count_open
from rollmq.workers.table import Table


class Instance:
    def __init__(self, lease: Lease, spec: RunSpec, facts: Facts, tables: list[Table]) -> None:
        self.slot, self.token, self.spec, self.facts, self.tables = lease.slot, lease.token, spec, facts, tables
        self.size = spec.instance_size
        self.position = lease.position  # at the last cut
        self.order: Order | None = None
        self.script: Script | None = None
        self.asks: list[Any] = [[] for _ in tables]  # the entries that the next step needs actions for
        self.resets: list[Reset] = []
        self.dropped = self.late_rewards = self._empty_resets = 0
        self.open_rows = count_open(lease.log[-1]) if lease.log else 0  # at the last cut
        self.broken = ""
        self.until = 0  # the loop steps on without a second look until this step, or until a slot is idle
        self.restart()

    def restart(self) -> None:
        """Takes up the position's counts with no episode running, so that the next reset is seeded."""
        self.step, self.seeded = self.position.step, -1
        self.idle = list(range(self.size))
        self.script = None
        self.episodes: Any = list(self.position.episodes or [-1] * self.size)
        self.tasks: Any = list(self.position.tasks or [0] * self.size)
        self.forget()

    def break_off(self) -> None:
        """Gives up the running episodes, and counts the rows that they leave open."""
        self.dropped, self.open_rows = self.dropped + self.open_rows, 0
        self.restart()

    def begin(self, order: Order) -> None:
        self.order = order
        resumed = self.position.order == order.number
        self.done = list(self.position.done) if resumed else [0] * self.size
        self._first_step = self.position.step - (self.done[0] if order.steps else 0)
        self.until = self._first_step + order.steps if order.steps else sys.maxsize

    def ended(self, subs: Sequence[int]) -> None:
        order = self.order
        if order and order.episodes and not self.script:
            for sub in subs:
                self.done[sub] += 1
            if all(done >= order.quota(self.slot + sub, self.spec.slots) for sub, done in enumerate(self.done)):
                self.until = self.step

    def task_index(self, sub: int) -> int:
        assert self.order
        return self.order.task_index(self.slot + sub, self.spec.slots, self.done[sub])

    def next_reset(self) -> Reset:
        assert self.order
        due = self.seeded < 0 or self.step - self.seeded >= self.spec.reseed_steps
        subs, tasks, episodes, given = tuple(self.idle), self.order.tasks, [], []
        for sub in subs:
            index = self.tasks[sub] = self.task_index(sub)
            episodes.append(int(self.episodes[sub]) + 1)
            given.append(tasks[index] if tasks else None)
        reset = Reset(self.step, due and len(subs) == self.size, subs, tuple(episodes), tuple(given))
        if reset.seeded:
            self.resets.clear()
        self.resets.append(reset)
        return reset

    def apply(self, reset: Reset) -> tuple[Any, ...]:
        """Returns the arguments of the adapter's `reset`."""
        self.idle = []
        # For the message, should the env reject it.
        indices = {int(self.tasks[sub]) for sub in reset.subs} if reset.tasks[0] is not None else ()
        self.reset_task = max(indices) if len(indices) == 1 and not self.script else None
        for index, sub in enumerate(reset.subs):
            self.episodes[sub] = reset.episodes[index]
        seeds = None
        if reset.seeded:
            self.seeded, self.checksums = self.step, [0] * sum(len(table.obs) + 1 for table in self.tables)
            seeds = [episode_seed(self.spec.seed, self.slot + sub, self.episodes[sub]) for sub in reset.subs]
        return reset.subs, seeds, reset.tasks

    def here(self) -> Position:
        assert self.order
        done = (self.step - self._first_step,) * self.size if self.order.steps else tuple(self.done)
        running = len(self.idle) < self.size
        episodes, tasks = tuple(map(int, self.episodes)), tuple(map(int, self.tasks))
        return Position(self.step, self.seeded, running, self.order.era, self.order.number, done, episodes, tasks)

    def moved(self, policy: int, places: np.ndarray) -> None:
        """A table was compacted."""
        self.asks[policy][:] = [places.item(index) for index in self.asks[policy]]

    @staticmethod
    def gather(instances: Sequence["Instance"], policy: int) -> np.ndarray:
        return np.array([index for instance in instances for index in instance.asks[policy]], np.intp)

    def check_progress(self) -> None:
        """Called after each reset: an env whose episodes all end before they begin would spin for ever."""
        self._empty_resets = self._empty_resets + 1 if len(self.idle) == self.size else 0
        if self._empty_resets >= 100:
            raise SpaceError("100 resets in a row left nobody to act")

    # For subclasses.

    def forget(self) -> None:
        """Ends all trajectories and frees their lanes."""
        raise NotImplementedError

    def was_reset(self, result: Any) -> None:
        raise NotImplementedError

    def stepped(self, result: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def deal(instances: Sequence[Any], actions: list[Arrays]) -> list[Any]:
        """From each policy's actions, in the sequence of `gather`, to the argument of each instance's `step`."""
        raise NotImplementedError
