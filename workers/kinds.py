"""The three kinds of instance: one agent in one slot, many agents in one slot, and many slots in one object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces import Arrays
from rollmq.workers.adapters import as_reward, end_code, reset_parts, step_parts
from rollmq.workers.instance import Instance
from rollmq.workers.noise import stream_key
from rollmq.workers.table import TRAJECTORY, TRUNCATED


class Single(Instance):
    _lanes: Sequence[int] = ()

    def forget(self) -> None:
        self._table, self._ask = self.tables[0], self.asks[0]
        self._table.close_lanes(list(self._lanes))
        self._lanes = ()
        self._ask.clear()

    def was_reset(self, result: Any) -> None:
        if not self._lanes:
            self._lanes, self._key = self._table.open_lanes(1), stream_key(self.spec.seed, self.slot)
        obs, info = reset_parts(result)
        self._name_trajectory()
        self._origin, self._ask[:] = self.step, [self._table.add(self._trajectory, self.step, 0, obs, 0.0, 0, info)]

    def stand_at(self, entry: int, step: int, origin: int) -> None:
        """In an episode that began at the step `origin`."""
        self.step, self._origin, self._ask[:] = step, origin, [] if self.idle else [entry]
        self._name_trajectory()

    def _name_trajectory(self) -> None:
        slot, episode, task = self.slot, self.episodes[0], self.tasks[0]
        self._trajectory = TRAJECTORY.pack(slot, self._lanes[0], slot, 0, episode, task, 0, self._key)

    def stepped(self, result: Any) -> None:
        obs, reward, terminated, truncated, info = step_parts(result)
        step, end = self.step + 1, end_code(terminated, truncated) if terminated or truncated else 0
        index = self._table.add(self._trajectory, step, step - self._origin, obs, as_reward(reward), end, info)
        self.step, self._ask[0] = step, index
        if end:
            self._ask.clear()
            self.idle = [0]
            self.ended(self.idle)

    @staticmethod
    def deal(instances: Sequence["Single"], actions: list[Arrays]) -> list[Any]:
        return instances[0]._table.actions.one_by_one(actions[0])


@dataclass
class _Life:
    policy: int
    lane: int
    trajectory: bytes
    t: int = -1


class Agents(Instance):
    _lives: dict[str, _Life] = {}  # noqa: RUF012  (replaced, never changed)

    def forget(self) -> None:
        for life in self._lives.values():
            self.tables[life.policy].close_lanes([life.lane])
        self._lives = {}
        self._gone: set[str] = set()
        self._clear_asks()

    def _clear_asks(self) -> None:
        self.asks = [[] for _ in self.tables]
        self._askers: list[list[str]] = [[] for _ in self.tables]

    def was_reset(self, result: Any) -> None:
        self.forget()
        self._episode = self.episodes[0]
        self._see(self.step, *result)
        if not self._lives:
            self.idle = [0]
        self.check_progress()

    def stepped(self, result: Any) -> None:
        self._clear_asks()
        self._see(self.step + 1, *result)
        self.step += 1
        if not self._lives:
            self.idle = [0]
            self.ended(self.idle)

    def _see(self, step: int, sights: list[Any], late_rewards: int) -> None:
        self.late_rewards += 0 if self.script else late_rewards
        for name, policy, obs, reward, end, info in sights:
            table = self.tables[policy]
            life = self._lives.get(name) or self._born(name, policy)
            life.t += 1
            try:
                index = table.add(life.trajectory, step, life.t, obs, reward, end, info)
            except SpaceError as error:
                raise SpaceError(f"agent {name!r}: {error}") from None
            if end:
                table.close_lanes([self._lives.pop(name).lane])
                self._gone.add(name)
            else:
                self.asks[policy].append(index)
                self._askers[policy].append(name)

    def _born(self, name: str, policy: int) -> _Life:
        table, episode, seats = self.tables[policy], self._episode, self.facts.agents
        if name in self._gone:  # a second life is a new trajectory, so it needs an episode number of its own
            episode = self.episodes[0] = self.episodes[0] + 1
        # Against frozen opponents, the seat that learns moves on with each episode.
        rival = bool(seats) and name != seats[(self.slot + self._episode) % len(seats)]
        (lane,) = table.open_lanes(1)
        code, key = table.agents.setdefault(name, len(table.agents)), stream_key(self.spec.seed, self.slot, name)
        packed = TRAJECTORY.pack(self.slot, lane, self.slot, code, episode, self.tasks[0], rival, key)
        life = self._lives[name] = _Life(policy, lane, packed)
        return life

    @staticmethod
    def deal(instances: Sequence["Agents"], actions: list[Arrays]) -> list[Any]:
        queues = [iter(table.actions.one_by_one(a)) for table, a in zip(instances[0].tables, actions, strict=True)]
        return [
            {name: next(queue) for queue, names in zip(queues, instance._askers, strict=True) for name in names}
            for instance in instances
        ]


class Batched(Instance):
    _lanes = np.zeros(0, np.int64)

    def forget(self) -> None:
        self.episodes, self.tasks = np.array(self.episodes), np.array(self.tasks)
        self.tables[0].close_lanes(self._lanes.tolist())
        self._lanes = self._askers = self.asks[0] = np.zeros(0, np.intp)
        self._t = np.full(self.size, -1)  # of each slot's last entry; -1 between episodes

    def was_reset(self, result: Any) -> None:
        if not len(self._lanes):
            self._lanes = np.sort(self.tables[0].open_lanes(self.size))
            self._keys = np.array([stream_key(self.spec.seed, self.slot + s) for s in range(self.size)], np.uint64)
        self._see(self.step, *result)
        self.check_progress()

    def apply(self, reset: Any) -> tuple[Any, ...]:
        self._t[list(reset.subs)] = -2  # numbered already, and its first observation may come with a later step
        return super().apply(reset)

    def stepped(self, result: Any) -> None:
        self._askers = self.asks[0] = self._askers[:0]
        self.step += 1
        self._see(self.step, *result)

    def _see(self, step: int, groups: list[Any], resets_itself: bool) -> None:
        for subs, obs, reward, end, info in groups:
            t = self._t[subs]
            if len(fresh := subs[t == -1]):  # the env reset these by itself
                self.episodes[fresh] += 1
                if self.order and self.order.episodes and not self.script:
                    due = np.array([self.task_index(sub) for sub in fresh.tolist()])
                    if ((due >= 0) & (due != self.tasks[fresh])).any():
                        raise SpaceError(
                            "it resets itself, so a sub-env cannot change its task between episodes. "
                            "Make --envs a multiple of the number of tasks"
                        )
                    self.tasks[fresh] = due
            t = np.maximum(t + 1, 0)
            if (limit := self.spec.max_episode_steps) and (over := (t >= limit) & (end == 0)).any():
                end = end | TRUNCATED * over
                self.idle += subs[over].tolist()
            fields = {"owner": self.slot, "lane": self._lanes[subs], "slot": self.slot + subs, "key": self._keys[subs]}
            fields |= {"episode": self.episodes[subs], "task": self.tasks[subs], "step": step, "t": t}
            indices = self.tables[0].extend(fields | {"reward": reward, "end": end}, obs, info)
            going = end == 0
            self._t[subs] = np.where(going, t, -1)
            self.asks[0] = np.concatenate([self.asks[0], indices[going]])
            self._askers = np.concatenate([self._askers, subs[going]])
            if self.order and self.order.episodes:
                self.ended(subs[~going & (t > 0)].tolist())
            if not resets_itself:
                self.idle = sorted({*self.idle, *subs[~going].tolist()})

    def moved(self, policy: int, places: np.ndarray) -> None:
        self.asks[0] = places[self.asks[0]]

    @staticmethod
    def gather(instances: Sequence[Instance], policy: int) -> np.ndarray:
        return np.concatenate([instance.asks[0] for instance in instances])

    @staticmethod
    def deal(instances: Sequence["Batched"], actions: list[Arrays]) -> list[Any]:
        layout, result, start = instances[0].tables[0].layouts.env_action, [], 0
        for instance in instances:
            stop = start + len(instance._askers)
            result.append((instance._askers.copy(), layout.nest([array[start:stop] for array in actions[0]])))
            start = stop
        return result


KINDS: dict[str, type[Instance]] = {"single": Single, "agents": Agents, "batched": Batched}
