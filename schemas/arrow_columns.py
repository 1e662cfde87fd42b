"""From NumPy columns to Arrow arrays, and back."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pyarrow as pa

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.layout import Arrays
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
    # Not `to_pandas_dtype`, which needs pandas before pyarrow 26.
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise TypeError(f"a column holds {kind}, and not numbers")
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}")
