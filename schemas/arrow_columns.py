"""From NumPy columns to Arrow arrays, and back."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.spaces.leaves import Leaf, TextLeaf
from rollmq.schemas.wire.run_spec import MAX_AGENT_NAME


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
    """A text becomes a string and a sequence a list, both without their padding."""
    if space.kind == "text":
        used = (padded := next(arrays)) != 0
        return pa.Array.from_buffers(pa.string(), len(used), [None, _offsets(used), pa.py_buffer(padded[used])])
    if not space.children:
        return to_arrow(next(arrays))
    if space.kind == "sequence":
        used = next(arrays)
        items = nested_to_arrow(space.children[0], (padded[used] for padded in arrays))
        return pa.Array.from_buffers(pa.list_(items.type), len(used), [None, _offsets(used)], children=[items])
    children = [nested_to_arrow(child, arrays) for child in space.children]
    return pa.StructArray.from_arrays(children, [str(key) for key in space.keys])


def _offsets(used: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.concatenate(([0], used.sum(1).cumsum())).astype(np.int32))


def nested_from_arrow(layout: Layout, array: pa.Array) -> Arrays:
    """The inverse of `nested_to_arrow`, which pads texts and sequences again."""
    if not layout.varies:
        return from_arrow(array)
    result = []
    for part, column in zip(layout.parts, _columns(array), strict=True):
        if isinstance(part, TextLeaf):
            result.append(_padded_text(part, column))
        elif isinstance(part, Leaf):
            result += from_arrow(column)
        else:
            counts, span = _lengths(column)
            try:
                result += part.padded(counts, [leaf[span] for leaf in nested_from_arrow(part.item, column.values)])
            except SpaceError as error:
                raise ProtocolError(str(error)) from None
    return result


def _columns(array: pa.Array) -> list[pa.Array]:
    if array.null_count:
        raise ProtocolError("a column holds nulls")
    if not isinstance(array, pa.StructArray):
        return [array]
    return [column for index in range(array.type.num_fields) for column in _columns(array.field(index))]


def _lengths(array: pa.Array) -> tuple[np.ndarray, slice]:
    """Of each string or list, and the span of all their values."""
    offsets = np.frombuffer(array.buffers()[1] if len(array) else bytes(4), np.int32, len(array) + 1)
    return np.diff(offsets), slice(offsets[0], offsets[-1])


def _padded_text(leaf: TextLeaf, array: pa.Array) -> np.ndarray:
    lengths, span = _lengths(array)
    data, (width,) = np.frombuffer(array.buffers()[2] or b"", np.uint8)[span], leaf.shape
    if lengths.max(initial=0) > width or not data.all():
        raise ProtocolError(f"{leaf.name} is longer than its space allows, or holds the character NUL")
    result = leaf.empty(len(array))
    result[np.arange(width) < lengths[:, None]] = data
    return result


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


class Place(NamedTuple):
    """Where a leaf's numbers lie in an IPC frame."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    def read(self, frame: bytes | memoryview) -> np.ndarray:
        shape, dtype, offset = self
        if dtype is not _BITS:
            return np.ndarray(shape, dtype, frame, offset)
        count = math.prod(shape)
        bits = np.unpackbits(np.ndarray((count + 7) // 8, _BYTES, frame, offset), count=count, bitorder="little")
        return np.ndarray(shape, dtype, bits)


_BITS, _BYTES = np.dtype(np.bool_), np.dtype(np.uint8)


def places_of(array: pa.Array, frame: pa.Buffer) -> list[Place | None]:
    """Of the leaves that `from_arrow` would give. None for one that has no fixed size, or that pyarrow has copied."""
    if array.null_count:
        raise ProtocolError("a column holds nulls")
    if isinstance(array, pa.StructArray):
        return [place for index in range(array.type.num_fields) for place in places_of(array.field(index), frame)]
    if isinstance(array, pa.ExtensionArray):
        (flat,) = places_of(array.storage.values, frame)
        return [flat and flat._replace(shape=(len(array), *array.type.shape))]
    if pa.types.is_string(array.type) or pa.types.is_list(array.type):
        return [None]
    dtype, data = _BITS if pa.types.is_boolean(array.type) else _dtype(array.type), array.buffers()[1]
    offset = data.address - frame.address if len(array) else 0
    return [Place((len(array),), dtype, offset) if 0 <= offset <= frame.size else None]


@cache
def _dtype(kind: pa.DataType) -> np.dtype:
    # Not `to_pandas_dtype`, which needs pandas before pyarrow 26.
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise TypeError(f"a column holds {kind}, and not numbers")
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}")
