"""Turns what an env returns into timesteps of the rollout buffers. There is one writer for each type of instance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire.orders import Position, Reset
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import TRUNCATED, EnvSpec, as_reward, end_code, unpack_reset, unpack_step
from rollmq.workers.inference.noise import stream_key
from rollmq.workers.rollout.buffer import RolloutBuffer, pack_trajectory

MAX_EMPTY_RESETS = 100


class EpisodeQuota(Protocol):
    def count_episodes(self, sub_envs: Sequence[int], step: int) -> None: ...

    def task_index(self, sub_env: int) -> int: ...


class TimestepWriter:
    """Counts one instance's steps and episodes, and knows which of its timesteps wait for an action."""

    def __init__(self, slot: int, spec: RunSpec, env_spec: EnvSpec, buffers: list[RolloutBuffer]) -> None:
        self.slot, self.spec, self.env_spec, self.buffers = slot, spec, env_spec, buffers
        self.step = 0
        self.episodes: Any = []  # for each sub-env, the number of the last episode that began
        self.tasks: Any = []  # and the index of that episode's task
        self.needs_reset: list[int] = []  # the sub-envs that have no episode running
        self.pending: list[Any] = [[] for _ in buffers]  # for each policy, the timesteps that wait for an action
        self.episode_quota: EpisodeQuota | None = None  # while the instance works on an order of whole episodes
        self.late_rewards = 0
        self._empty_resets = 0

    def restart(self, position: Position) -> None:
        """Takes up the position's counts, with no episode running."""
        size = self.spec.instance_size
        self.close_trajectories()
        self.step, self.needs_reset = position.step, list(range(size))
        self.episodes, self.tasks = list(position.episodes or [-1] * size), list(position.tasks or [0] * size)

    @property
    def running(self) -> bool:
        return len(self.needs_reset) < self.spec.instance_size

    def start_episodes(self, reset: Reset) -> None:
        """Called before the env is reset."""
        self.needs_reset = []
        for sub_env, episode in zip(reset.sub_envs, reset.episodes, strict=True):
            self.episodes[sub_env] = episode

    def add_reset(self, result: Any) -> None:
        raise NotImplementedError

    def add_step(self, result: Any) -> None:
        raise NotImplementedError

    def close_trajectories(self) -> None:
        raise NotImplementedError

    def reindex(self, policy: int, new_indices: np.ndarray) -> None:
        """Called when a buffer has been compacted."""
        self.pending[policy] = [new_indices.item(index) for index in self.pending[policy]]

    @staticmethod
    def gather(writers: Sequence[Any], policy: int) -> np.ndarray:
        """The pending timesteps of these writers, which are all of one type."""
        return np.array([index for writer in writers for index in writer.pending[policy]], np.intp)

    @staticmethod
    def scatter(writers: Sequence[Any], actions: list[Arrays]) -> list[Any]:
        """From each policy's actions, in the order of `gather`, to the argument of each env's `step`."""
        raise NotImplementedError

    def _episodes_ended(self, sub_envs: Sequence[int]) -> None:
        if self.episode_quota:
            self.episode_quota.count_episodes(sub_envs, self.step)

    def _check_progress(self) -> None:
        """An env whose episodes all end before they begin would be reset for ever."""
        self._empty_resets = 0 if self.running else self._empty_resets + 1
        if self._empty_resets >= MAX_EMPTY_RESETS:
            raise SpaceError(f"{MAX_EMPTY_RESETS} resets in a row left nobody to act")


class SingleAgentWriter(TimestepWriter):
    """For one agent in one slot."""

    _trajectory: int | None = None

    def add_reset(self, result: Any) -> None:
        buffer = self.buffers[0]
        if self._trajectory is None:
            (self._trajectory,) = buffer.open_trajectories(1)
            self._noise_key = stream_key(self.spec.seed, self.slot)
        obs, info = unpack_reset(result)
        self._packed = pack_trajectory(self.slot, self._trajectory, self.episodes[0], self.tasks[0], self._noise_key)
        self._first_step = self.step
        self.pending[0] = [buffer.add(self._packed, self.step, 0, obs, 0.0, 0, info)]

    def add_step(self, result: Any) -> None:
        obs, reward, terminated, truncated, info = unpack_step(result)
        step = self.step + 1
        end = end_code(terminated, truncated) if terminated or truncated else 0
        index = self.buffers[0].add(self._packed, step, step - self._first_step, obs, as_reward(reward), end, info)
        self.step = step
        if end:
            self.pending[0], self.needs_reset = [], [0]
            self._episodes_ended(self.needs_reset)
        else:
            self.pending[0] = [index]

    def skip_to(self, step: int, timestep: int) -> None:
        """For the fast path, which has written the timesteps of the running episode up to this one."""
        self.step, self.pending[0] = step, [timestep]

    def close_trajectories(self) -> None:
        if self._trajectory is not None:
            self.buffers[0].close_trajectories([self._trajectory])
        self._trajectory, self.pending[0] = None, []

    @staticmethod
    def scatter(writers: Sequence["SingleAgentWriter"], actions: list[Arrays]) -> list[Any]:
        return writers[0].buffers[0].layouts.env_action.each_for_env(actions[0])


@dataclass
class _Agent:
    policy: int
    trajectory: int
    packed: np.ndarray
    t: int = -1


class MultiAgentWriter(TimestepWriter):
    """For many agents in one slot."""

    def __init__(self, slot: int, spec: RunSpec, env_spec: EnvSpec, buffers: list[RolloutBuffer]) -> None:
        super().__init__(slot, spec, env_spec, buffers)
        self._agents: dict[str, _Agent] = {}
        self._finished: set[str] = set()  # in this episode
        self._clear_pending()

    def add_reset(self, result: Any) -> None:
        self.close_trajectories()
        self._env_episode = self.episodes[0]
        self._add(self.step, *result)
        if not self._agents:
            self.needs_reset = [0]
        self._check_progress()

    def add_step(self, result: Any) -> None:
        self._clear_pending()
        self._add(self.step + 1, *result)
        self.step += 1
        if not self._agents:
            self.needs_reset = [0]
            self._episodes_ended(self.needs_reset)

    def _add(self, step: int, agent_steps: list[Any], late_rewards: int) -> None:
        self.late_rewards += late_rewards
        for name, policy, obs, reward, end, info in agent_steps:
            buffer = self.buffers[policy]
            agent = self._agents.get(name) or self._new_agent(name, policy)
            agent.t += 1
            try:
                index = buffer.add(agent.packed, step, agent.t, obs, reward, end, info)
            except SpaceError as error:
                raise SpaceError(f"agent {name!r}: {error}") from None
            if end:
                buffer.close_trajectories([self._agents.pop(name).trajectory])
                self._finished.add(name)
            else:
                self.pending[policy].append(index)
                self.pending_agents[policy].append(name)

    def _new_agent(self, name: str, policy: int) -> _Agent:
        buffer, episode, names = self.buffers[policy], self._env_episode, self.env_spec.agents
        if name in self._finished:  # an agent that comes back has a new trajectory, which needs a number of its own
            episode = self.episodes[0] = self.episodes[0] + 1
        # Against frozen opponents, the agent that learns changes with each episode.
        opponent = bool(names) and name != names[(self.slot + self._env_episode) % len(names)]
        (trajectory,) = buffer.open_trajectories(1)
        number = buffer.agent_number(name)
        noise_key = stream_key(self.spec.seed, self.slot, name)
        packed = pack_trajectory(self.slot, trajectory, episode, self.tasks[0], noise_key, number, opponent)
        self._agents[name] = _Agent(policy, trajectory, packed)
        return self._agents[name]

    def close_trajectories(self) -> None:
        for agent in self._agents.values():
            self.buffers[agent.policy].close_trajectories([agent.trajectory])
        self._agents, self._finished = {}, set()
        self._clear_pending()

    def _clear_pending(self) -> None:
        self.pending = [[] for _ in self.buffers]
        self.pending_agents: list[list[str]] = [[] for _ in self.buffers]

    @staticmethod
    def scatter(writers: Sequence["MultiAgentWriter"], actions: list[Arrays]) -> list[Any]:
        policies = zip(writers[0].buffers, actions, strict=True)
        queues = [iter(buffer.layouts.env_action.each_for_env(chosen)) for buffer, chosen in policies]
        return [
            {name: next(queue) for queue, names in zip(queues, writer.pending_agents, strict=True) for name in names}
            for writer in writers
        ]


class BatchedWriter(TimestepWriter):
    """For many slots in one env object."""

    # Values of `_t` for a sub-env that has no timestep in its episode.
    _BETWEEN_EPISODES = -1
    _BEING_RESET = -2  # its episode has its number, and its first observation may come with a later step

    _trajectories = np.zeros(0, np.intp)

    def restart(self, position: Position) -> None:
        super().restart(position)
        self.episodes, self.tasks = np.array(self.episodes), np.array(self.tasks)
        self._t = np.full(self.spec.instance_size, self._BETWEEN_EPISODES)  # of each sub-env's last timestep

    def start_episodes(self, reset: Reset) -> None:
        super().start_episodes(reset)
        self._t[list(reset.sub_envs)] = self._BEING_RESET

    def add_reset(self, result: Any) -> None:
        if not len(self._trajectories):
            slots = range(self.slot, self.slot + self.spec.instance_size)
            self._trajectories = np.sort(self.buffers[0].open_trajectories(len(slots)))
            self._slots, self._all_sub_envs = np.array(slots), np.arange(len(slots)).tobytes()
            self._noise_keys = np.array([stream_key(self.spec.seed, slot) for slot in slots], np.uint64)
        self._add(*result)
        self._check_progress()

    def add_step(self, result: Any) -> None:
        self.pending_sub_envs = self.pending[0] = np.zeros(0, np.intp)
        self.step += 1
        try:
            self._add(*result)
        except Exception:
            self.step -= 1  # as with the other writers, a step that failed is not counted
            raise

    def _add(self, groups: list[Any], resets_itself: bool) -> None:
        for sub_envs, obs, reward, end, info in groups:
            # Most simulators answer for all their sub-envs, and a slice is cheaper than their indices.
            where = slice(None) if sub_envs.tobytes() == self._all_sub_envs else sub_envs
            t = self._t[where]
            if len(autoreset := sub_envs[t == self._BETWEEN_EPISODES]):
                self._start_autoreset_episodes(autoreset)
            t = np.maximum(t + 1, 0)
            if (limit := self.spec.max_episode_steps) and (too_long := (t >= limit) & (end == 0)).any():
                end = end | TRUNCATED * too_long
                self.needs_reset += sub_envs[too_long].tolist()
            fields = {
                "owner": self.slot,
                "trajectory": self._trajectories[where],
                "slot": self._slots[where],
                "noise_key": self._noise_keys[where],
                "episode": self.episodes[where],
                "task": self.tasks[where],
                "step": self.step,
                "t": t,
                "reward": reward,
                "end": end,
            }
            first = self.buffers[0].extend(fields, obs, info)
            going_on = end == 0
            self._t[where] = np.where(going_on, t, self._BETWEEN_EPISODES)
            (places,) = going_on.nonzero()
            self.pending[0] = _joined(self.pending[0], places + first)
            self.pending_sub_envs = _joined(self.pending_sub_envs, sub_envs.take(places))
            if self.episode_quota:
                self._episodes_ended(sub_envs[~going_on & (t > 0)].tolist())
            if not resets_itself:
                self.needs_reset = sorted({*self.needs_reset, *sub_envs[~going_on].tolist()})

    def _start_autoreset_episodes(self, sub_envs: np.ndarray) -> None:
        self.episodes[sub_envs] += 1
        if self.episode_quota:
            tasks = np.array([self.episode_quota.task_index(sub_env) for sub_env in sub_envs.tolist()])
            if ((tasks >= 0) & (tasks != self.tasks[sub_envs])).any():
                raise SpaceError(
                    "it resets itself, so a sub-env cannot change its task between episodes. "
                    "Make --envs a multiple of the number of tasks"
                )
            self.tasks[sub_envs] = tasks

    def close_trajectories(self) -> None:
        self.buffers[0].close_trajectories(self._trajectories.tolist())
        self._trajectories = self.pending_sub_envs = self.pending[0] = np.zeros(0, np.intp)

    def reindex(self, policy: int, new_indices: np.ndarray) -> None:
        self.pending[0] = new_indices[self.pending[0]]

    @staticmethod
    def gather(writers: Sequence["BatchedWriter"], policy: int) -> np.ndarray:
        return np.concatenate([writer.pending[0] for writer in writers])

    @staticmethod
    def scatter(writers: Sequence["BatchedWriter"], actions: list[Arrays]) -> list[Any]:
        layout = writers[0].buffers[0].layouts.env_action
        leaves = layout.for_env(actions[0])
        result, start = [], 0
        for writer in writers:
            stop = start + len(writer.pending_sub_envs)
            result.append((writer.pending_sub_envs.copy(), layout.nest([leaf[start:stop] for leaf in leaves])))
            start = stop
        return result


def _joined(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    return np.concatenate([earlier, later]) if len(earlier) else later


WRITERS: dict[str, type[TimestepWriter]] = {
    "single": SingleAgentWriter,
    "agents": MultiAgentWriter,
    "batched": BatchedWriter,
}
