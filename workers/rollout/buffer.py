"""The rollout buffer, in which a worker keeps one policy's timesteps until they are sent.

A timestep is an observation with the reward that came with it. Unless it ends its trajectory it needs an action, which
is written beside it. A row is a timestep together with the next of its trajectory, so stepping needs no further
bookkeeping.
"""

import itertools
import struct
from typing import Any

import numpy as np

from rollmq.schemas.rows import MASK, PolicyLayouts
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire.episode_values import SUCCESS
from rollmq.workers.inference.masks import allows_nothing, flat_mask
from rollmq.workers.info_values import as_episode_value, as_numbers, as_success, check_shape, find, success_for_each

# What stays the same along a trajectory is packed once, by `pack_trajectory`.
_TRAJECTORY_FIELDS = (
    "owner",  # the instance's first slot
    "trajectory",  # an id that is used again once the trajectory has ended
    "slot",
    "agent",  # a number from `agent_number`
    "episode",
    "task",
    "opponent",  # whether a frozen opponent acts here
    "noise_key",
)
_TRAJECTORY = struct.Struct("7qQ")
# These columns are the rows of one array of int64, in the order that native/env_steps.h expects.
_INTEGER_FIELDS = (
    *_TRAJECTORY_FIELDS,
    "step",  # in the instance's history
    "t",  # in the episode
)
_OTHER_FIELDS = {
    "reward": np.float32,
    "end": np.uint8,  # TERMINATED, TRUNCATED, both or 0
    "checksummed": np.bool_,
    "logp": np.float32,
    "version": np.int64,
}
MAX_UNUSED_NAMES = 100


def pack_trajectory(
    slot: int, trajectory: int, episode: int, task: int, noise_key: int, agent: int = 0, opponent: bool = False
) -> np.ndarray:
    """For `RolloutBuffer.add`, in an instance that has one slot."""
    return np.frombuffer(_TRAJECTORY.pack(slot, trajectory, slot, agent, episode, task, opponent, noise_key), np.int64)


class RolloutBuffer:
    """Each column has a row for each timestep, of which the first `size` are in use, in the order of their arrival."""

    def __init__(self, layouts: PolicyLayouts) -> None:
        self.layouts = layouts
        self.size = self._capacity = 0
        self.meta: dict[str, np.ndarray] = {name: np.zeros(0) for name in (*_INTEGER_FIELDS, *_OTHER_FIELDS)}
        self.obs = layouts.obs.empty(0)
        self.action = layouts.action.empty(0)
        self.params = np.zeros((0, layouts.action.params_width), np.float32)
        self.needs_logp = np.zeros(0, np.bool_)  # it has an action, but no log-probability or version yet
        self.info = [np.zeros(0) for _ in layouts.info_keys]  # each takes the shape of its key's first value
        self._info_seen: set[str] = set()
        self.episode_values = np.zeros((0, 0))  # the first value widens it
        # Where masks come from `info`, this column is widened when the first is seen.
        self.mask = np.zeros((0, 0 if layouts.mask_leaf is None else layouts.action.mask_width), np.bool_)
        self.state = np.zeros((0, 0), np.float32)  # the first recurrent policy widens it
        self.next_states = np.zeros((0, 0), np.float32)  # by trajectory: the state after its last action
        self.agents: dict[str, int] = {}  # the number of each name, in rising order
        self._agent_numbers = itertools.count()
        first = layouts.obs.leaves[0]
        # The dtype and shape of an observation that is one array, which can be stored without a closer look.
        self.plain_obs: tuple[Any, Any] = (
            (None, None) if first.path or layouts.obs.varies else (first.dtype, first.shape)
        )
        self._free_trajectories: list[int] = []
        self._checked = 0
        self.reserve(64)

    @property
    def timestep_bytes(self) -> int:
        return sum([column.nbytes for column in self._columns()]) // self._capacity

    def fields(self, indices: np.ndarray, *names: str) -> Arrays:
        return [self.meta[name].take(indices) for name in names]

    def agent_number(self, name: str) -> int:
        if name not in self.agents:
            self.agents[name] = next(self._agent_numbers)
        return self.agents[name]

    def agent_names(self, timesteps: np.ndarray) -> np.ndarray:
        places = np.searchsorted(list(self.agents.values()), self.meta["agent"][timesteps])
        return np.array(list(self.agents), np.str_)[places]

    def open_trajectories(self, count: int) -> list[int]:
        if (missing := count - len(self._free_trajectories)) > 0:
            known = len(self.next_states)
            self.next_states = np.pad(self.next_states, ((0, max(missing, known)), (0, 0)))
            self._free_trajectories[:0] = reversed(range(known, len(self.next_states)))
        return [self._free_trajectories.pop() for _ in range(count)]

    def close_trajectories(self, trajectories: list[int]) -> None:
        self._free_trajectories += trajectories

    def add(self, trajectory: np.ndarray, step: int, t: int, obs: Any, reward: float, end: int, info: Any) -> int:
        """Adds one timestep, and returns its index."""
        index = self.size
        if index == self._capacity:
            self.reserve(1)
        dtype, shape = self.plain_obs
        if type(obs) is np.ndarray and obs.dtype is dtype and obs.shape == shape:
            self.obs[0][index] = obs
        else:
            self._set_obs(index, obs)
        self._trajectory_fields[index] = trajectory
        steps, times, rewards, ends = self._timestep_fields
        steps[index], times[index], rewards[index], ends[index] = step, t, reward, end
        self.size = index + 1  # first, so that what a refused `info` has left is cleared with its instance's timesteps
        if info:
            self._set_info(index, info)
            if end or self.layouts.episode_keys:
                self._set_episode_values(index, info, end)
        return index

    def extend(self, fields: dict[str, Any], obs: Any, info: dict[str, Any]) -> int:
        """Adds many timesteps, from values that have a leading axis, and returns the first one's index."""
        count = len(fields["trajectory"])
        self.reserve(count)
        span = slice(self.size, self.size + count)
        self._set_obs(span, obs, count)
        for name, values in fields.items():
            self.meta[name][span] = values
        self.size += count
        if info:
            self._set_info(span, info, count)
            self._set_many_episode_values(span.start, info, fields["end"])
        return span.start

    def skip(self, count: int) -> None:
        """Leaves room for timesteps that the caller fills in later."""
        self.reserve(count)
        self.size += count

    def _set_obs(self, where: int | slice, obs: Any, *batch_shape: int) -> None:
        for column, value in zip(self.obs, self.layouts.obs.flatten(obs, *batch_shape), strict=True):
            column[where] = value
        if self.layouts.mask_leaf is not None:
            self.set_mask(where, self.obs[self.layouts.mask_leaf][where], *batch_shape)

    def _set_info(self, where: int | slice, info: dict[str, Any], *batch_shape: int) -> None:
        if self.layouts.action.mask_width and info.get(MASK) is not None:
            self.set_mask(where, info[MASK], *batch_shape)
        for index, key in enumerate(self.layouts.info_keys):
            if (value := find(info, key)) is None:
                continue
            numbers = as_numbers(key, value, *batch_shape)
            if (shape := numbers.shape[len(batch_shape) :]) != self.info[index].shape[1:] or key not in self._info_seen:
                if np.isnan(numbers).all():
                    continue
                if key in self._info_seen:
                    check_shape(key, shape, self.info[index].shape[1:])
                self.info[index] = np.full((self._capacity, *shape), np.nan)
                self._info_seen.add(key)
            self.info[index][where] = numbers

    def _set_episode_values(self, index: int, info: dict[str, Any], end: int) -> None:
        if end and (value := find(info, SUCCESS)) is not None:
            self._set_episode_value(index, 0, as_success(value))
        for place, (key, reduction) in enumerate(self.layouts.episode_keys, 1):
            if (end or reduction != "last") and (value := find(info, key)) is not None:
                self._set_episode_value(index, place, as_episode_value(key, value))

    def _set_many_episode_values(self, start: int, info: dict[str, Any], end: np.ndarray) -> None:
        """The adapter has made `info` flat."""
        if SUCCESS in info and len(ended := np.flatnonzero(end)):
            self._set_episode_value(start + ended, 0, success_for_each(info[SUCCESS][ended], True, len(ended)))
        for place, (key, reduction) in enumerate(self.layouts.episode_keys, 1):
            if key in info and len(wanted := np.flatnonzero(end) if reduction == "last" else np.arange(len(end))):
                self._set_episode_value(start + wanted, place, as_episode_value(key, info[key][wanted], len(wanted)))

    def _set_episode_value(self, where: int | np.ndarray, place: int, value: float | np.ndarray) -> None:
        if not self.episode_values.shape[1]:
            self.episode_values = np.full((self._capacity, 1 + len(self.layouts.episode_keys)), np.nan)
        self.episode_values[where, place] = value

    def set_mask(self, where: Any, mask: Any, *batch_shape: int) -> None:
        width = self.layouts.action.mask_width
        if not self.mask.shape[1]:
            self.mask = np.ones((self._capacity, width), np.bool_)
        self.mask[where] = flat_mask(mask, width, *batch_shape)

    def set_actions(self, indices: np.ndarray, actions: Arrays, params: np.ndarray | None = None) -> None:
        """`params` are those that the actions were sampled from. Actions from a replay log have none."""
        for column, values in zip(self.action, actions, strict=True):
            column[indices] = values
        if params is not None:
            self.params[indices], self.needs_logp[indices] = params, True

    def set_state_width(self, width: int) -> None:
        """Another width means another network, whose states start as zeros."""
        if width != self.state.shape[1]:
            self.state = np.zeros((self._capacity, width), np.float32)
            self.next_states = np.zeros((len(self.next_states), width), np.float32)

    def find_unusable(self) -> list[tuple[int, str]]:
        """The timesteps since the last call that no policy could act on, each with the reason."""
        start, self._checked = self._checked, self.size
        new, found = slice(start, self.size), []
        if self.mask.shape[1]:
            stuck = allows_nothing(self.layouts.action, self.mask[new]) & (self.meta["end"][new] == 0)
            found += [(start + i, "an action mask that allows no action") for i in np.flatnonzero(stuck).tolist()]
        for leaf, column in zip(self.layouts.obs.leaves, self.obs, strict=True):
            if leaf.may_be_unusable(column[new]):
                faults = ((index, leaf.fault(column[index, ...])) for index in range(start, self.size))
                found += [(index, fault) for index, fault in faults if fault]
        return found

    def compact(self, kept: np.ndarray) -> np.ndarray:
        """Forgets all timesteps but those that `kept` marks. Returns the new index of each of those, by its old one."""
        indices = np.flatnonzero(kept)
        for column in self._columns():
            column[: len(indices)] = column.take(indices, 0)
        self._clear(len(indices), self.size)
        if len(self.agents) > MAX_UNUSED_NAMES + len(indices):  # envs that invent names would fill it
            in_use = set(self.meta["agent"][: len(indices)].tolist())
            self.agents = {name: number for name, number in self.agents.items() if number in in_use}
        self.size, self._checked = len(indices), 0
        new_indices = np.empty(len(kept), np.intp)
        new_indices[indices] = np.arange(len(indices))
        return new_indices

    def _columns(self) -> Arrays:
        own = self.params, self.needs_logp, self.episode_values, self.mask, self.state
        return [*self.meta.values(), *own, *self.obs, *self.action, *self.info]

    def _clear(self, start: int, stop: int) -> None:
        """Gives free room the values that most timesteps have, so that those need not be written."""
        for column in (*self.info, self.episode_values):
            column[start:stop] = np.nan
        self.mask[start:stop] = True
        self.needs_logp[start:stop] = self.meta["end"][start:stop] = self.meta["checksummed"][start:stop] = 0

    def reserve(self, count: int) -> None:
        """Makes room for so many more timesteps, which may replace the columns."""
        if self.size + count <= self._capacity:
            return
        old_columns = self._columns()
        # Columns that are a power of two apart would compete for the same lines of the cache.
        capacity = self._capacity = max(self.size + count, 2 * self._capacity) | 8

        def wider(column: np.ndarray) -> np.ndarray:
            return np.zeros((capacity, *column.shape[1:]), column.dtype)

        self.integers = np.zeros((len(_INTEGER_FIELDS), capacity), np.int64)
        self.meta = dict(zip(_INTEGER_FIELDS, self.integers, strict=True))
        self.meta["noise_key"] = self.meta["noise_key"].view(np.uint64)
        self.meta |= {name: np.zeros(capacity, dtype) for name, dtype in _OTHER_FIELDS.items()}
        own = self.params, self.needs_logp, self.episode_values, self.mask, self.state
        self.params, self.needs_logp, self.episode_values, self.mask, self.state = map(wider, own)
        self.obs, self.action, self.info = (list(map(wider, leaves)) for leaves in (self.obs, self.action, self.info))
        for new, old in zip(self._columns(), old_columns, strict=True):
            new[: self.size] = old[: self.size]
        self._clear(self.size, capacity)
        # For `add`. A memoryview stores one number sooner than NumPy does.
        self._trajectory_fields = self.integers[: len(_TRAJECTORY_FIELDS)].T
        self._timestep_fields: list[Any] = [self.meta[name].data for name in ("step", "t", "reward", "end")]
