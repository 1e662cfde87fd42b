"""Rows in memory, as NumPy columns, and the same columns as Arrow arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.heads import mask_width
from rollmq.schemas.messages import MAX_AGENT_NAME, EnvSpaces, RunSpec, Space, Spaces
from rollmq.schemas.spaces import Arrays, Layout, layout, sampled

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


RESERVED = (*SCALARS, "obs", "action", "next_obs", "agent", *MASKS, "state", "iteration")


@dataclass(frozen=True)
class Layouts:
    """One policy's spaces and columns, ready for use."""

    spaces: Spaces
    multi_agent: bool = False
    info_keys: tuple[str, ...] = ()

    @cached_property
    def obs(self) -> Layout:
        return layout(self.spaces.observation, "obs")

    @cached_property
    def env_action(self) -> Layout:
        return layout(self.spaces.action, "action")

    @cached_property
    def action(self) -> Layout:
        return sampled(self.env_action)

    @cached_property
    def mask_leaf(self) -> int | None:
        """Which leaf of the observation is the action mask, if one is."""
        paths = [leaf.path for leaf in self.obs.leaves]
        return paths.index((MASK,)) if mask_width(self.action) and (MASK,) in paths else None


def policy_layouts(spaces: EnvSpaces, spec: RunSpec) -> list[Layouts]:
    if sorted(spaces.policies) != spec.policy_names:
        raise ProtocolError(f"the spaces are for the policies {sorted(spaces.policies)}, not {spec.policy_names}")
    return [Layouts(spaces.policies[name], spaces.multi_agent, spec.info_keys) for name in spec.policy_names]


@dataclass(frozen=True, eq=False)
class Rows:
    """Steps. Only the rows `next_at` keep a `next_obs`; the others' is the following row's `obs`."""

    columns: dict[str, np.ndarray]
    obs: Arrays
    action: Arrays
    next_at: np.ndarray
    next_obs: Arrays

    def __len__(self) -> int:
        return len(self.columns["t"])

    def between(self, start: int, stop: int) -> "Rows":
        first, last = np.searchsorted(self.next_at, (start, stop))
        return Rows(
            {name: column[start:stop] for name, column in self.columns.items()},
            [array[start:stop] for array in self.obs],
            [array[start:stop] for array in self.action],
            self.next_at[first:last] - start,
            [array[first:last] for array in self.next_obs],
        )

    def take(self, picks: np.ndarray) -> "Rows":
        """Any rows in any sequence. The result keeps a `next_obs` exactly where a trajectory breaks off."""
        columns = {name: column[picks] for name, column in self.columns.items()}
        next_at = np.flatnonzero(breaks(columns))
        return Rows(
            columns,
            [array[picks] for array in self.obs],
            [array[picks] for array in self.action],
            next_at,
            self.following(picks[next_at]),
        )

    def following(self, picks: np.ndarray) -> Arrays:
        """The `next_obs` of these rows."""
        places = np.searchsorted(self.next_at, picks)
        kept = self.next_at[places] == picks
        result = [array.take(picks + 1, axis=0, mode="clip") for array in self.obs]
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
        blank = np.full(model.shape[1:], name in MASKS, model.dtype)
        arrays = [p.columns[name] if name in p.columns else np.tile(blank, (len(p), 1)) for p in parts]
        return np.concatenate(arrays)

    offsets = np.cumsum([0, *map(len, parts[:-1])])
    return Rows(
        {name: column(name) for name in dict.fromkeys(name for part in parts for name in part.columns)},
        join([part.obs for part in parts]),
        join([part.action for part in parts]),
        np.concatenate([part.next_at + offset for part, offset in zip(parts, offsets, strict=True)]),
        join([part.next_obs for part in parts]),
    )


def no_rows(layouts: Layouts, mask: int = 0, state: int = 0) -> Rows:
    """It has the columns in the sequence in which they travel."""
    columns = {name: np.zeros(0, dtype) for name, dtype in SCALARS.items()}
    if layouts.multi_agent:
        columns["agent"] = np.zeros(0, np.str_)
    columns |= {key: np.zeros(0, np.float64) for key in layouts.info_keys}
    if mask:
        columns |= {name: np.zeros((0, mask), np.bool_) for name in MASKS}
    if state:
        columns["state"] = np.zeros((0, state), np.float32)
    return Rows(columns, layouts.obs.empty(0), layouts.action.empty(0), np.zeros(0, np.int64), layouts.obs.empty(0))


def to_arrow(array: np.ndarray) -> pa.Array:
    # From buffers, because pa.array imports pandas wherever that is installed.
    if array.dtype.kind == "U":
        texts = [text.encode() for text in array.tolist()]
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
        return pa.Array.from_buffers(pa.string(), len(texts), [None, *map(pa.py_buffer, (offsets, b"".join(texts)))])
    flat = np.ascontiguousarray(array).reshape(-1)
    data = np.packbits(flat, bitorder="little") if flat.dtype == np.bool_ else flat
    values = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(data)])
    if array.ndim == 1:
        return values
    tensor = _tensor_type(array.dtype, array.shape[1:])
    lists = pa.Array.from_buffers(tensor.storage_type, len(array), [None], children=[values])
    return pa.ExtensionArray.from_storage(tensor, lists)


@cache
def _tensor_type(dtype: np.dtype, shape: tuple[int, ...]) -> pa.DataType:
    return pa.fixed_shape_tensor(pa.from_numpy_dtype(dtype), shape)


def nested_to_arrow(space: Space, arrays: Iterator[np.ndarray]) -> pa.Array:
    if not space.children:
        return to_arrow(next(arrays))
    children = [nested_to_arrow(child, arrays) for child in space.children]
    return pa.StructArray.from_arrays(children, [str(key) for key in space.keys])


def from_arrow(array: pa.Array) -> Arrays:
    """The leaves of a column that was read from IPC, and so has no offset."""
    if array.null_count:
        raise ProtocolError("a column holds nulls")
    if isinstance(array, pa.StructArray):
        return [leaf for index in range(array.type.num_fields) for leaf in from_arrow(array.field(index))]
    if isinstance(array, pa.ExtensionArray):
        (values,) = from_arrow(array.storage.values.slice(0, len(array) * array.type.storage_type.list_size))
        return [values.reshape(len(array), *array.type.shape)]
    if pa.types.is_string(array.type):
        texts = array.to_pylist()
        if max(map(len, texts), default=0) > MAX_AGENT_NAME:
            raise ProtocolError(f"an agent's name has over {MAX_AGENT_NAME} characters")
        return [np.array(texts, np.str_)]
    data = array.buffers()[1] or b""
    if pa.types.is_boolean(array.type):
        return [np.unpackbits(np.frombuffer(data, np.uint8), count=len(array), bitorder="little").view(np.bool_)]
    return [np.frombuffer(data, _dtype(array.type), len(array))]


@cache
def _dtype(kind: pa.DataType) -> np.dtype:
    return np.dtype(kind.to_pandas_dtype())
