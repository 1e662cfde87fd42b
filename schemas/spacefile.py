"""Spaces as people write them, in JSON. docs/outside.md has the format."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rollmq.schemas.errors import SpaceError, suggest
from rollmq.schemas.messages import SHARED, EnvSpaces, Space, Spaces
from rollmq.schemas.spaces import MAX_DEPTH, MAX_VALUE_BYTES, describe, layout

FORMAT = 1
_FIELDS = {  # those that are needed, and those that may be left out
    "box": ((), ("shape", "low", "high", "dtype")),
    "discrete": (("n",), ("start", "dtype")),
    "multi_discrete": (("nvec",), ("start", "dtype")),
    "multi_binary": (("n",), ()),
    "dict": (("spaces",), ()),
    "tuple": (("spaces",), ()),
}


def read_spaces(value: Any) -> EnvSpaces:
    several = isinstance(value, dict) and "policies" in value
    _check_keys(value, "the file", ("policies",) if several else ("observation", "action"), ("format", "multi_agent"))
    if value.get("format", FORMAT) != FORMAT:
        raise SpaceError(
            f"it has format {value['format']!r}, and this rollmq reads {FORMAT}. Write that number, or upgrade rollmq"
        )
    if not isinstance(multi_agent := value.get("multi_agent", several), bool):
        raise SpaceError("multi_agent must be true or false")
    if not several:
        return EnvSpaces({SHARED: _pair(value, "")}, multi_agent)
    if not isinstance(policies := value["policies"], dict) or not policies:
        raise SpaceError("policies must be an object with an entry for each policy's name")
    for name, pair in policies.items():
        _check_keys(pair, f"policies.{name}", ("observation", "action"), ())
    return EnvSpaces({name: _pair(pair, f"policies.{name}.") for name, pair in sorted(policies.items())}, multi_agent)


def _pair(value: dict[str, Any], where: str) -> Spaces:
    return Spaces(*(describe(_space(value[key], where + key, 0), where + key) for key in ("observation", "action")))


def _check_keys(value: Any, where: str, needed: tuple[str, ...], optional: tuple[str, ...]) -> None:
    if not isinstance(value, dict):
        raise SpaceError(f"{where} must be an object with {' and '.join(needed)}, not {value!r:.60}")
    for key in value.keys() - {*needed, *optional}:
        raise SpaceError(f"{where} has the unknown key {key!r}. {suggest(key, (*needed, *optional))}")
    for key in needed:
        if key not in value:
            raise SpaceError(f"{where} lacks the key {key!r}")


def _space(value: Any, where: str, depth: int) -> gym.Space:
    if not isinstance(value, dict) or "type" not in value or depth > MAX_DEPTH:
        raise SpaceError(f'{where} must be an object with a "type", nested at most {MAX_DEPTH} deep')
    spelt = {name.replace("_", ""): name for name in _FIELDS}  # Gymnasium's own spelling is taken too
    if (kind := spelt.get(str(value["type"]).lower().replace("_", ""))) is None:
        raise SpaceError(f"{where} has the unknown type {value['type']!r}. {suggest(str(value['type']), _FIELDS)}")
    _check_keys(value, where, ("type", *_FIELDS[kind][0]), _FIELDS[kind][1])
    if kind not in ("dict", "tuple"):
        try:
            return _leaf(kind, value)
        except (AssertionError, OverflowError, TypeError, ValueError) as error:
            raise SpaceError(f"{where} is not a valid {kind}: {error!s:.300}") from None
    if not isinstance(parts := value["spaces"], dict if kind == "dict" else list):
        raise SpaceError(f"{where}.spaces must be {'an object' if kind == 'dict' else 'a list'}")
    if isinstance(parts, dict):
        return gym.Dict({key: _space(part, f"{where}.{key}", depth + 1) for key, part in parts.items()})
    return gym.Tuple([_space(part, f"{where}[{index}]", depth + 1) for index, part in enumerate(parts)])


def _counts(value: Any, key: str) -> np.ndarray:
    if (array := np.asarray(value[key])).size and (array.dtype.kind != "i" or array.min() < 1):
        raise ValueError(f"{key} must hold whole numbers above 0, not {value[key]!r}")
    if (np.prod if key == "shape" else np.sum)(array, dtype=np.float64) > MAX_VALUE_BYTES:
        raise ValueError(f"{key} is over the limit of {MAX_VALUE_BYTES:,} entries")
    return array


def _leaf(kind: str, value: dict[str, Any]) -> gym.Space:
    typed: Any = {"dtype": np.dtype(value["dtype"]).type} if "dtype" in value else {}
    if kind == "discrete":
        return gym.Discrete(_counts(value, "n").tolist(), start=value.get("start", 0), **typed)
    if kind == "multi_discrete":
        return gym.MultiDiscrete(_counts(value, "nvec"), start=value.get("start"), **typed)
    if kind == "multi_binary":
        return gym.MultiBinary(_counts({"shape": value["n"]}, "shape").tolist())
    dtype = np.dtype(value.get("dtype", "float32"))
    whole = np.iinfo(dtype) if dtype.kind in "iu" else None
    widest = (whole.min, whole.max) if whole else (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    low, high = (_bound(value.get(key), end, dtype) for key, end in zip(("low", "high"), widest, strict=True))
    if "shape" not in value and not (low.ndim or high.ndim):
        raise ValueError("it needs a shape, or a list as a bound")
    shape = tuple(np.atleast_1d(_counts(value, "shape")).tolist()) if "shape" in value else low.shape or high.shape
    for bound in (low, high):
        if bound.ndim and bound.shape != shape:
            raise ValueError(f"a bound has shape {bound.shape}, and the space {shape}")
    return gym.Box(np.full(shape, low), np.full(shape, high), shape, dtype.type)


def _bound(value: Any, widest: float, dtype: np.dtype) -> np.ndarray:
    given = np.array(value, object)
    if not all(entry is None or isinstance(entry, int | float) for entry in given.flat):
        raise ValueError(f"a bound is a number, null for none, or a list of these, not {value!r}")
    return np.array([widest if entry is None else entry for entry in given.flat], dtype).reshape(given.shape)


def write_spaces(spaces: EnvSpaces) -> dict[str, Any]:
    policies = {
        name: {"observation": write_space(pair.observation), "action": write_space(pair.action)}
        for name, pair in spaces.policies.items()
    }
    return {"format": FORMAT, "multi_agent": spaces.multi_agent, "policies": policies}


def write_space(space: Space) -> dict[str, Any]:
    if space.children:
        parts = [write_space(child) for child in space.children]
        named = dict(zip(map(str, space.keys), parts, strict=True))
        return {"type": space.kind, "spaces": named if space.kind == "dict" else parts}
    (leaf,) = layout(space, "space").leaves
    if space.kind == "multi_binary":
        return {"type": space.kind, "n": list(leaf.shape)}
    if space.kind == "box":
        ends = (end.flat[0] if (end == end.flat[0]).all() else end for end in (leaf.low, leaf.high))
        low, high = (
            np.where(np.isfinite(end), np.asarray(end).astype(object), np.array(None)).tolist() for end in ends
        )
        return {"type": space.kind, "shape": list(leaf.shape), "low": low, "high": high, "dtype": space.dtype}
    counts = {"n" if space.kind == "discrete" else "nvec": np.reshape(leaf.counts, leaf.shape).tolist()}
    typed = {} if leaf.dtype == np.int64 else {"dtype": space.dtype}
    return {"type": space.kind, **counts, "start": leaf.low.tolist(), **typed}
