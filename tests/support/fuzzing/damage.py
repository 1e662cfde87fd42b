"""Ways to damage an input: in its bytes, or in its values, which gets past the first checks."""

import base64
import contextlib
import math
import struct

import msgspec
from msgspec import msgpack

WHOLES = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 255, 4097, 2**20, 2**24, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64 - 1]
FLOATS = [-1.0, 0.0, 0.5, 1e-320, 1e30, 4e38, 1e308, -1e308, math.inf, math.nan]
TEXTS = ["", " ", "e", "A", "\0", "é" * 300, "*", "[", "{x}%s", "../x", "1e999", "state", "action_mask", "obs_9", "t"]
TEXTS += ["box", "discrete", "multi_discrete", "multi_binary", "text", "dict", "tuple", "sequence", "lz4", "zstd"]
# NumPy reads a dtype's name as a small language.
TEXTS += ["bool", "uint8", "int8", "uint64", "float16", "float64", "longdouble", ">f4", ">i8", "c8", "M8[s]", "O", "U0"]
TEXTS += ["V0", "S999999999", "f4,f4", "(9999,9999)f4", "(2,f4", "i4,(", "(,)f4", "T"]
BYTES = [b"", b"\0", b"\xff" * 4, b"\xff" * 8, b"\x7f" * 8, bytes(3), bytes(8), struct.pack("<f", math.nan)]
BYTES += [struct.pack("<q", number) for number in (-(2**63), -5, 2**24, 2**31, 2**40, 2**63 - 1)]
TEXTS += [base64.b64encode(data).decode() for data in BYTES]  # as JSON has bytes
OTHERS = [
    None,
    True,
    False,
    [],
    {},
    [0, 0],
    [[0, 0]],
    [1, 1, 1],
    [None, "x"],
    [[], [1]],
    [1] * 70,
    [2**20] * 3,
    {"": 0},
]
LIKE = {int: WHOLES, float: FLOATS, str: TEXTS, bytes: BYTES}
ANY = WHOLES + FLOATS + TEXTS + BYTES + OTHERS


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(data) + 1), rng.choice([1, 4, 8, 64])
        match rng.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[at : at + size] * rng.choice([1, 100])
            case 3:
                data[at:at] = rng.choice([b"[", b'{"a":', b"\x91", b"\x81\xa1a"]) * 20_000  # nested deeply
            case 4 | 5 | 6:  # a length or an offset
                at, word = at - at % 4, rng.choice(BYTES)
                data[at : at + len(word)] = word
            case _:
                data[at : at + 1] = [rng.choice([0, 1, 127, 255, rng.randrange(256)])]
    return bytes(data)


def damaged_value(value, rng):
    """A copy in which one to three places, at any depth, have changed."""
    root = [_copy(value)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        holder, key = rng.choice(places)
        choice = rng.random()
        if choice < 0.07 and holder is not root:
            del holder[key]
        elif choice < 0.12 and isinstance(holder, list):
            holder.insert(key, _copy(holder[key]))
        elif choice < 0.12:
            holder[rng.choice(TEXTS)] = holder.pop(key)
        elif choice < 0.2:
            other, other_key = rng.choice(places)
            holder[key] = _copy(other[other_key])
        else:
            holder[key] = _copy(rng.choice(ANY)) if choice < 0.35 else _like(holder[key], rng)
    return root[0]


def _copy(value):
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list | tuple) else value


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def _like(value, rng):
    if isinstance(value, msgpack.Ext):
        code = value.code if rng.random() < 0.9 else rng.randrange(10)
        return msgpack.Ext(code, damaged_msgpack(bytes(value.data), rng))
    if isinstance(value, bytes) and rng.random() < 0.7:  # it may be a message in turn
        return damaged_msgpack(value, rng)
    if type(value) is int and abs(value) < 2**62 and rng.random() < 0.3:
        return value + rng.choice([-1, 1])
    return not value if isinstance(value, bool) else _copy(rng.choice(LIKE.get(type(value), OTHERS)))


def damaged_json(data, rng):
    if rng.random() < 0.15:
        return damaged_bytes(data, rng)
    return msgspec.json.encode(damaged_value(msgspec.json.decode(data), rng))


def damaged_msgpack(data, rng):
    if rng.random() > 0.15:
        with contextlib.suppress(ValueError, TypeError, RecursionError, msgspec.DecodeError):
            return msgpack.encode(damaged_value(msgpack.decode(data), rng))
    return damaged_bytes(data, rng)
