"""Env calls and their results as bytes, without pickle: MessagePack that also keeps NumPy's types and tuples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import msgpack

from rollmq.schemas.errors import SpaceError

_ARRAY, _TUPLE, _SCALAR = 1, 2, 3


def encode(value: Any) -> bytes:
    return msgpack.encode(_packed(value))


def decode(data: bytes | memoryview) -> Any:
    return msgpack.decode(data, ext_hook=_unpacked)


def _packed(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):  # a Python number would make an env's arithmetic round otherwise
        return msgpack.Ext(_SCALAR, msgpack.encode((value.dtype.str, (), value.tobytes())))
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, tuple):
        return msgpack.Ext(_TUPLE, encode(list(value)))
    if isinstance(value, list):
        return [_packed(item) for item in value]
    if isinstance(value, Mapping):
        return {_packed(key): _packed(item) for key, item in value.items()}
    if (array := np.asarray(value)).dtype.kind not in "biufU":
        raise SpaceError(f"it returned {value!r:.80}, which does not hold numbers")
    return msgpack.Ext(_ARRAY, msgpack.encode((array.dtype.str, array.shape, array.tobytes())))


def _unpacked(code: int, data: memoryview) -> Any:
    if code == _TUPLE:
        return tuple(decode(data))
    dtype, shape, raw = msgpack.decode(data)
    array = np.frombuffer(raw, dtype)
    return array[0] if code == _SCALAR else array.reshape(shape).copy()
