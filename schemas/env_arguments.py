"""An env's keyword arguments as JSON that keeps their types, for the wire and for settings.json.

A value that JSON would turn into another, such as a tuple or an array, becomes {TAG: its type, "value": ...}. A value
that is not data, such as a function, is left out. It reaches only a run's own workers, by their pipe.
"""

import base64
import json
import math
from collections import OrderedDict
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from rollmq.schemas.errors import UsageError
from rollmq.schemas.json_checks import MAX_BYTES, MAX_DEPTH

TAG = "__rollmq__"
LEFT_OUT = {TAG: "left out"}

_ARRAY_KINDS = "biufcSUmM"
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict}
_FROM_TEXT: dict[str, Any] = {"int": int, "float": float, "complex": complex, "path": Path, "bytes": base64.b64decode}


class _NotData(Exception):
    pass


def encode_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Values that are encoded already, as those from a run's folder are, stay as they are."""
    encoded: dict[str, Any] = {}
    room: float = MAX_BYTES
    for name, value in arguments.items():
        try:
            size: float = len(json.dumps(data := _encode(value, name, 0), ensure_ascii=False).encode())
        except (_NotData, UnicodeError):
            size = math.inf
        encoded[name], room = (data, room - size) if size <= room else (LEFT_OUT, room)
    return encoded


def left_out(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those whose values `encode_arguments` leaves out."""
    names = [name for name, data in encode_arguments(arguments).items() if data == LEFT_OUT]
    return {name: arguments[name] for name in names if not _is_tagged(arguments[name])}


def data_arguments(encoded: Mapping[str, Any], objects: Container[str]) -> dict[str, Any]:
    """Without those that reach the env as `objects`. The learner and its workers compare the hashes of these."""
    return {name: data for name, data in encoded.items() if name not in objects}


def decode_arguments(encoded: Mapping[str, Any]) -> dict[str, Any]:
    for name, data in encoded.items():
        if data == LEFT_OUT:
            raise UsageError(
                f"env_args[{name!r}] is not data, or is over {MAX_BYTES:,} bytes, so it reaches only the workers of "
                "the Python program that passes it. Pass it there again, or make it inside the env's factory"
            )
    try:
        return {name: _decode(data) for name, data in encoded.items()}
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(f"the env's arguments are malformed: {error!r}") from None


def has_tags(encoded: Any) -> bool:
    return f'"{TAG}"' in json.dumps(encoded)


def _is_tagged(value: Any) -> bool:
    return type(value) is dict and TAG in value


def _encode(value: Any, name: str, depth: int) -> Any:
    kind = type(value)
    if depth > MAX_DEPTH:
        raise UsageError(f"--env-arg {name} is nested more than {MAX_DEPTH} deep. Flatten it, or pass a path instead.")
    if value is None or kind in (bool, str) or _is_tagged(value):
        return value
    if (kind is int and abs(value) < 1 << 63) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [_encode(item, name, depth + 1) for item in value]
    if kind is dict and all(type(key) is str for key in value):
        return {key: _encode(item, name, depth + 1) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        return {TAG: kind.__name__, "value": [_encode(list(pair), name, depth) for pair in value.items()]}
    if kind in _SEQUENCES.values():
        items = _encode(list(value), name, depth)
        return {TAG: kind.__name__, "value": items if kind is tuple else sorted(items, key=repr)}
    if kind in (int, float, complex) or kind is type(Path()):
        return {TAG: "path" if isinstance(value, Path) else kind.__name__, "value": str(value)}
    if kind is bytes:
        return {TAG: "bytes", "value": base64.b64encode(value).decode()}
    return _encode_numpy(value)


def _encode_numpy(value: Any) -> dict[str, Any]:
    import numpy as np  # `rollmq --help` has no use for it

    is_array = type(value) is np.ndarray
    if not (is_array or isinstance(value, np.generic)) or value.dtype.kind not in _ARRAY_KINDS:
        raise _NotData
    if not value.dtype.itemsize or value.nbytes > MAX_BYTES:
        raise _NotData
    data = base64.b64encode(value.tobytes()).decode()
    return {TAG: "array" if is_array else "scalar", "dtype": value.dtype.str, "shape": [*value.shape], "value": data}


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return [_decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if TAG not in data:
        return {key: _decode(item) for key, item in data.items()}
    kind, value = data[TAG], data["value"]
    if kind in ("array", "scalar"):
        from rollmq.schemas.spaces.dtypes import array_from_bytes

        array = array_from_bytes(base64.b64decode(value), data["dtype"], _ARRAY_KINDS).reshape(data["shape"]).copy()
        return array if kind == "array" else array[()]
    return _FROM_TEXT[kind](value) if kind in _FROM_TEXT else (_SEQUENCES | _MAPPINGS)[kind](_decode(value))
