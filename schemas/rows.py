"""Rows in memory, as NumPy columns. A row is one step: an observation, the action, and what followed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.spaces.description import EnvSpaces, Spaces
from rollmq.schemas.spaces.layout import Arrays, Layout, check_space, layout
from rollmq.schemas.wire.episode_values import EPISODE_VALUES, EpisodeKey, parse_episode_keys
from rollmq.schemas.wire.orders import Fragment
from rollmq.schemas.wire.run_spec import RunSpec

MASK, NEXT_MASK = MASKS = "action_mask", "next_action_mask"
SCALARS: dict[str, np.dtype] = {
    "slot": np.dtype(np.int64),
    "episode": np.dtype(np.int64),
    "t": np.dtype(np.int64),
    "reward": np.dtype(np.float32),
    "terminated": np.dtype(np.bool_),
    "truncated": np.dtype(np.bool_),
    "logp": np.dtype(np.float32),
    "version": np.dtype(np.int64),
    "task": np.dtype(np.int64),
}


RESERVED = (*SCALARS, "obs", "action", "next_obs", "agent", *MASKS, "state", "iteration", EPISODE_VALUES)


@dataclass(frozen=True)
class PolicyLayouts:
    """One policy's spaces and columns, ready for use."""

    spaces: Spaces
    multi_agent: bool = False
    info_keys: tuple[str, ...] = ()
    episode_keys: tuple[EpisodeKey, ...] = ()

    @cached_property
    def obs(self) -> Layout:
        return layout(self.spaces.observation, "obs")

    @cached_property
    def env_action(self) -> Layout:
        return layout(self.spaces.action, "action")

    @cached_property
    def action(self) -> Layout:
        """Actions as they were sampled, before they are clipped and cast for the env."""
        return self.env_action.as_sampled()

    @cached_property
    def mask_leaf(self) -> int | None:
        """Which leaf of the observation is the action mask, if one is."""
        paths = [leaf.path for leaf in self.obs.leaves]
        return paths.index((MASK,)) if self.action.mask_width and (MASK,) in paths else None


def check_spaces(spaces: Spaces) -> None:
    check_space(spaces.observation, "obs")
    check_space(spaces.action, "action")
    if spaces.action.varies:
        raise ProtocolError("an action space has a text or a sequence in it")


def policy_layouts(spaces: EnvSpaces, spec: RunSpec) -> list[PolicyLayouts]:
    if sorted(spaces.policies) != spec.policies.names:
        raise ProtocolError(f"the spaces are for the policies {sorted(spaces.policies)}, not {spec.policies.names}")
    for pair in spaces.policies.values():
        check_spaces(pair)
    keys = spec.info_keys, parse_episode_keys(spec.episode_keys)
    return [PolicyLayouts(spaces.policies[name], spaces.multi_agent, *keys) for name in spec.policies.names]


@dataclass(frozen=True, eq=False)
class Rows:
    """Only the rows at the indices `next_at` store a `next_obs`. For the others it is the following row's `obs`."""

    columns: dict[str, np.ndarray]
    obs: Arrays
    action: Arrays
    next_at: np.ndarray
    next_obs: Arrays
    # Only the rows of a whole batch have these.
    broken_off: tuple[int, ...] = ()  # the rows that are marked as truncated because their episode was lost
    after_flush: bool = False  # no episode goes on from an earlier batch
    fragments: tuple[Fragment, ...] = ()  # that they came in, for a recording's replay logs

    def __len__(self) -> int:
        return len(self.columns["t"])

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each column."""
        nested = {"obs": (*self.obs, *self.next_obs), "action": self.action}
        sizes = {name: column.nbytes for name, column in self.columns.items()}
        return sizes | {name: sum([array.nbytes for array in arrays]) for name, arrays in nested.items()}

    @property
    def last_of_trajectory(self) -> np.ndarray:
        """Marks the rows at which a trajectory ends, or is cut off."""
        last = np.zeros(len(self), np.bool_)
        last[self.next_at] = True
        return last

    @property
    def episode_ends(self) -> np.ndarray:
        """The rows at which the env, or its time limit, ended an episode."""
        ended = self.columns["terminated"] | self.columns["truncated"]
        ended[list(self.broken_off)] = False  # the summary counts those as inexact restarts
        return np.flatnonzero(ended)

    def between(self, start: int, stop: int) -> "Rows":
        first, last = np.searchsorted(self.next_at, (start, stop))
        return Rows(
            {name: column[start:stop] for name, column in self.columns.items()},
            [array[start:stop] for array in self.obs],
            [array[start:stop] for array in self.action],
            self.next_at[first:last] - start,
            [array[first:last] for array in self.next_obs],
        )

    def take(self, indices: np.ndarray) -> "Rows":
        """Any rows in any order. The result keeps a `next_obs` exactly where a trajectory breaks off."""
        columns = {name: column[indices] for name, column in self.columns.items()}
        next_at = np.flatnonzero(breaks(columns))
        return Rows(
            columns,
            [array[indices] for array in self.obs],
            [array[indices] for array in self.action],
            next_at,
            self.next_obs_of(indices[next_at]),
        )

    def next_obs_of(self, indices: np.ndarray) -> Arrays:
        places = np.searchsorted(self.next_at, indices)
        kept = self.next_at[places] == indices
        result = [array.take(indices + 1, axis=0, mode="clip") for array in self.obs]
        for array, source in zip(result, self.next_obs, strict=True):
            array[kept] = source[places[kept]]
        return result


def breaks(columns: dict[str, np.ndarray]) -> np.ndarray:
    """For each row, whether the row after it is anything but the next step of the same trajectory."""
    result = columns["terminated"] | columns["truncated"]
    result[:-1] |= columns["t"][1:] != columns["t"][:-1] + 1
    for name in ("slot", "episode", "agent"):
        if name in columns:
            result[:-1] |= columns[name][1:] != columns[name][:-1]
    result[-1:] = True
    return result


def concatenate(parts: Sequence[Rows]) -> Rows:
    def join(lists: list[Arrays]) -> Arrays:
        return [np.concatenate(arrays) for arrays in zip(*lists, strict=True)]

    def column(name: str) -> np.ndarray:
        # A part may lack a mask, which allows every action, or a recurrent state, which starts as zeros.
        model = next(part.columns[name] for part in parts if name in part.columns)
        blank = np.full(model.shape[1:], np.nan if name == EPISODE_VALUES else name in MASKS, model.dtype)
        arrays = [p.columns[name] if name in p.columns else np.tile(blank, (len(p), 1)) for p in parts]
        return np.concatenate(arrays if name in RESERVED else in_one_shape(name, arrays))

    offsets = np.cumsum([0, *map(len, parts[:-1])])
    return Rows(
        {name: column(name) for name in dict.fromkeys(name for part in parts for name in part.columns)},
        join([part.obs for part in parts]),
        join([part.action for part in parts]),
        np.concatenate([part.next_at + offset for part, offset in zip(parts, offsets, strict=True)]),
        join([part.next_obs for part in parts]),
    )


def in_one_shape(key: str, columns: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Parts of an info key's column. One that has no value need not know the shape of the others' arrays."""
    if len({column.shape[1:] for column in columns}) == 1:
        return list(columns)
    shapes = sorted({column.shape[1:] for column in columns if not np.isnan(column).all()}) or [()]
    if len(shapes) > 1:
        raise SpaceError(f"info[{key!r}] has the shapes {shapes[0]} and {shapes[1]}, and a column needs a fixed one.")
    return [one if one.shape[1:] == shapes[0] else np.full((len(one), *shapes[0]), np.nan) for one in columns]


def no_rows(layouts: PolicyLayouts, mask: int = 0, state: int = 0, info_shapes: Sequence[tuple[int, ...]] = ()) -> Rows:
    """No rows, with the columns in the order in which they travel."""
    columns = {name: np.zeros(0, dtype) for name, dtype in SCALARS.items()}
    if layouts.multi_agent:
        columns["agent"] = np.zeros(0, np.str_)
    for key, shape in zip(layouts.info_keys, info_shapes or [()] * len(layouts.info_keys), strict=True):
        columns[key] = np.zeros((0, *shape), np.float64)
    if mask:
        columns |= {name: np.zeros((0, mask), np.bool_) for name in MASKS}
    if state:
        columns["state"] = np.zeros((0, state), np.float32)
    return Rows(columns, layouts.obs.empty(0), layouts.action.empty(0), np.zeros(0, np.int64), layouts.obs.empty(0))
