"""Finds keys in an env's `info`, and reads their values as numbers. A dot in a key may lead into a nested dict."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollmq.schemas.errors import SpaceError
from rollmq.schemas.rows import MASK
from rollmq.schemas.wire.episode_values import SUCCESS, UNREADABLE, parse_episode_keys
from rollmq.schemas.wire.run_spec import RunSpec

MAX_EPISODE_VALUE = 1e100  # so that every sum is finite


def named_keys(spec: RunSpec) -> tuple[str, ...]:
    """Those of `--info-key` and `--episode-key`."""
    return tuple(dict.fromkeys((*spec.info_keys, *(key.path for key in parse_episode_keys(spec.episode_keys)))))


def find(info: Any, key: str) -> Any:
    """The key's value, or None. A key that really has a dot comes before a nested one."""
    if not isinstance(info, dict | Mapping):
        return None
    if (value := info.get(key)) is not None or "." not in key:
        return value
    nested = (find(info[outer], inner) for outer, inner in _splits(key) if outer in info)
    return next((value for value in nested if value is not None), None)


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """At each dot, from the last to the first."""
    return ((key[:at], key[at + 1 :]) for at in reversed(range(len(key))) if key[at] == ".")


def as_success(value: Any) -> float:
    """Nobody has asked for this key, so a value that is no success must not end the run."""
    if value is None:
        return math.nan
    try:
        number = value if isinstance(value, int | float) else np.asarray(value).item()
    except (TypeError, ValueError, RuntimeError):  # the last is torch's, for a tensor with a gradient
        return UNREADABLE
    return float(number) if isinstance(number, int | float) and not (number < 0 or number > 1) else UNREADABLE


def as_numbers(key: str, value: Any, *batch_shape: int) -> np.ndarray:
    with contextlib.suppress(ValueError):  # a ragged list
        if (array := np.asarray(value)).dtype.kind in "biuf" and 0 not in array.shape[len(batch_shape) :]:
            return array
    hint = f". Name one of its keys, as in {key}.{next(iter(value))}" if isinstance(value, Mapping) and value else ""
    raise SpaceError(f"info[{key!r}] is {value!r:.80}, which is neither a number nor an array of one shape{hint}")


def as_episode_value(key: str, value: Any, *batch_shape: int) -> np.ndarray:
    array = as_numbers(key, value, *batch_shape)
    if array.size != math.prod(batch_shape):
        shape = array.shape[len(batch_shape) :]
        raise SpaceError(f"info[{key!r}] has the shape {shape}, and --episode-key needs a single number")
    numbers = array.reshape(batch_shape).astype(np.float64)
    if (np.abs(numbers) > MAX_EPISODE_VALUE).any():
        raise SpaceError(f"info[{key!r}] is {value!r:.80}, which is too large for --episode-key")
    return numbers


def select_batched_info(info: Any, keys: Sequence[str], count: int) -> dict[str, np.ndarray]:
    """These keys and the success, each as a new float64 array with NaN for the sub-envs that lack it."""
    selected: dict[str, np.ndarray] = {}
    if not keys and type(info) is dict and SUCCESS not in info:
        return selected
    for key in keys:
        if found := _find_batched(info, key):
            selected[key] = _number_for_each(key, *found, count)
    if SUCCESS not in selected and (found := _find_batched(info, SUCCESS)):
        selected[SUCCESS] = success_for_each(*found, count)
    return selected


def _find_batched(info: Any, key: str) -> tuple[Any, Any] | None:
    """The key's values, and which sub-envs gave one. Gymnasium marks those with `_key`, at each level of nesting."""
    if not isinstance(info, dict | Mapping):  # Gymnasium 0.29 has a dict or None for each sub-env
        values = [find(one, key) for one in info] if isinstance(info, list | tuple | np.ndarray) else []
        return (values, True) if any(value is not None for value in values) else None
    if info.get(key) is not None:
        return info[key], info.get(f"_{key}", True)
    for outer, inner in _splits(key) if "." in key else ():
        if found := _find_batched(info.get(outer), inner):
            return found[0], np.logical_and(found[1], info.get(f"_{outer}", True))
    return None


def _number_for_each(key: str, values: Any, given: Any, count: int) -> np.ndarray:
    if not _has_entries(values):  # such as another library's array
        values = as_numbers(key, values)
    if np.shape(given) not in ((), (count,)) or not _has_entries(values) or len(values) != count:
        raise SpaceError(f"info[{key!r}] is {values!r:.80}, and not an entry for each of {count} sub-envs")
    given = np.broadcast_to(given, count).astype(np.bool_)
    if _is_plain(values):
        found = values[given]
    else:  # Gymnasium keeps lists, tuples and NumPy's booleans as objects
        given &= [value is not None for value in values]
        found = as_numbers(key, [values[index] for index in np.flatnonzero(given)], int(given.sum()))
    numbers = np.full((count, *found.shape[1:]), np.nan)
    numbers[given] = found
    return numbers


def apply_final_info(info: dict[str, np.ndarray], final: dict[str, np.ndarray], ended: np.ndarray) -> None:
    """Gives the sub-envs that `ended` their last step's values, in place of those of the reset that followed it."""
    for key in (info.keys() | final.keys()) - {MASK}:
        if key in info:
            info[key][ended] = np.nan
        if key in final and not np.isnan(final[key][ended]).all():
            if key not in info or np.isnan(info[key]).all():
                info[key] = np.full_like(final[key], np.nan)
            check_shape(key, final[key].shape[1:], info[key].shape[1:])
            info[key][ended] = final[key][ended]


def check_shape(key: str, shape: tuple[int, ...], earlier: tuple[int, ...]) -> None:
    if shape != earlier:
        raise SpaceError(f"info[{key!r}] has the shape {shape} after {earlier}, and a column needs a fixed one")


def success_for_each(values: Any, given: Any, count: int) -> np.ndarray:
    if hasattr(values, "__array__") and not isinstance(values, np.ndarray):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            values = np.asarray(values)
    if np.shape(given) not in ((), (count,)) or not _has_entries(values) or len(values) != count:
        return np.full(count, UNREADABLE)
    if _is_plain(values) and values.ndim == 1:
        numbers = np.where((values < 0) | (values > 1), UNREADABLE, values.astype(np.float64))
    else:
        numbers = np.array([as_success(value) for value in values])
    return np.where(given, numbers, np.nan)


def _is_plain(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf"


def _has_entries(values: Any) -> bool:
    return isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim > 0)
