"""An env's arguments and results as bytes, without pickle: MessagePack that also keeps NumPy's types and tuples."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces as gym
from msgspec import msgpack

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.spaces.description import Space
from rollmq.schemas.spaces.dtypes import array_from_bytes
from rollmq.schemas.spaces.gymnasium_spaces import describe, to_gym

_ARRAY, _TUPLE, _SCALAR, _SET, _LARGE_INT, _OBJECTS, _GENERATOR, _SPACE = range(1, 9)
_AS_THEY_ARE = {type(None), bool, float, str, bytes}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_ARRAY_KINDS = "biufcSU"
_SCALAR_KINDS = "biufcm"  # NumPy counts a timedelta among its numbers
_MALFORMED = (
    msgspec.DecodeError,
    AssertionError,
    AttributeError,
    LookupError,
    OverflowError,
    RecursionError,
    TypeError,
    ValueError,
)


def encode(value: Any) -> bytes:
    try:
        return msgpack.encode(_packed(value))
    except (RecursionError, TypeError, UnicodeError, ValueError):
        raise _not_data(value) from None


def decode(data: bytes | memoryview) -> Any:
    try:
        return _decoder.decode(data)
    except _MALFORMED as error:
        raise ProtocolError(f"malformed value: {error}") from None


def _not_data(value: Any) -> SpaceError:
    return SpaceError(f"{value!r:.80} is not plain data, such as numbers, text, arrays, or lists and dicts of them")


def _packed(value: Any) -> Any:
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, np.ndarray):
        return _packed_array(value)
    if isinstance(value, np.number | np.bool_):  # a Python number would make an env's arithmetic round otherwise
        return msgpack.Ext(_SCALAR, msgpack.encode((value.dtype.str, (), value.tobytes())))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        return msgpack.Ext(_LARGE_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True))
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, tuple | set | frozenset):
        return msgpack.Ext(_TUPLE if isinstance(value, tuple) else _SET, encode(list(value)))
    if isinstance(value, list):
        return [_packed(item) for item in value]
    if isinstance(value, gym.Space):
        described = msgpack.encode(describe(value, "the space"))
        generators = [part.np_random for part in _parts(copy.deepcopy(value))]  # reading one may seed it
        return msgpack.Ext(_SPACE, encode([described, generators]))
    if isinstance(value, Mapping):
        return {_packed(key): _packed(item) for key, item in value.items()}
    if isinstance(value, np.random.Generator) and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        return msgpack.Ext(_GENERATOR, encode(value.bit_generator.state))
    if (array := np.asarray(value)).dtype == object:
        raise _not_data(value)
    return _packed_array(array)


def _packed_array(array: np.ndarray) -> msgpack.Ext:
    if array.dtype.kind in _ARRAY_KINDS:
        return msgpack.Ext(_ARRAY, msgpack.encode((array.dtype.str, array.shape, array.tobytes())))
    if array.dtype != object:
        raise _not_data(array)
    return msgpack.Ext(_OBJECTS, encode([array.shape, list(array.flat)]))


def _unpacked(code: int, data: memoryview) -> Any:
    if code in (_ARRAY, _SCALAR):
        dtype, shape, raw = msgpack.decode(data)
        array = array_from_bytes(raw, dtype, _SCALAR_KINDS if code == _SCALAR else _ARRAY_KINDS)
        return array[0] if code == _SCALAR else array.reshape(shape).copy()
    if code == _LARGE_INT:
        return int.from_bytes(data, signed=True)
    content = _decoder.decode(data)
    if code == _SPACE:
        return _unpacked_space(*content)
    if code == _OBJECTS:
        shape, items = content
        return np.fromiter(items, object, len(items)).reshape(shape)
    if code == _GENERATOR and content["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, content["bit_generator"])(0)
        bits.state = content
        _check_position(bits.state)
        return np.random.Generator(bits)
    return {_TUPLE: tuple, _SET: set}[code](content)


def _check_position(state: dict[str, Any]) -> None:
    """NumPy takes a place in a generator's buffer on trust, and would read memory beyond it."""
    if not 0 <= state["state"].get("pos", 0) <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
        raise ValueError("a generator's position is outside its buffer")


def _unpacked_space(described: bytes, generators: list[np.random.Generator]) -> gym.Space:
    space = to_gym(msgpack.decode(described, type=Space))
    for part, generator in zip(_parts(space), generators, strict=True):
        state = generator.bit_generator.state
        if isinstance(generator.bit_generator, type(part.np_random.bit_generator)):
            part.np_random.bit_generator.state = state
    return space


def _parts(space: gym.Space) -> Iterator[gym.Space]:
    """The space and all those within it, each of which has a generator for its samples."""
    yield space
    if isinstance(space, gym.Dict | gym.Tuple):
        for part in space.values() if isinstance(space, gym.Dict) else space.spaces:
            yield from _parts(part)
    elif isinstance(space, gym.Sequence):
        yield from _parts(space.feature_space)


_decoder = msgpack.Decoder(ext_hook=_unpacked)
DEFAULT_RESET = encode((None, None))  # the argument of a reset with no seed and no options
