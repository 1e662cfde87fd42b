"""Gymnasium spaces as data, and their values as flat lists of arrays, one for each leaf."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.messages import EnvSpaces, Space

MAX_DEPTH = 16
MAX_VALUE_BYTES = 16 << 20  # so that a row with its next observation fits a parcel

Arrays = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Leaf:
    path: tuple[str | int, ...]
    name: str
    kind: str
    dtype: np.dtype
    shape: tuple[int, ...]
    low: np.ndarray
    high: np.ndarray  # inclusive

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def counts(self) -> list[int]:
        """The number of choices in each entry of a leaf that is not a Box."""
        return (self.high.astype(np.int64) - self.low.astype(np.int64) + 1).ravel().tolist()

    def empty(self, *lead: int) -> np.ndarray:
        return np.zeros((*lead, *self.shape), self.dtype)

    def outside(self, values: np.ndarray) -> bool:
        return bool(((values < self.low) | (values > self.high)).any())

    def cast(self, value: Any, *lead: int) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype is self.dtype and value.shape == lead + self.shape:
            return value
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise SpaceError(f"{self.name} is not an array of shape {self.shape}: {error}") from None
        if array.dtype.kind not in "biuf":
            raise SpaceError(f"{self.name} must hold numbers, but it is {value!r:.80}")
        if array.shape != (wanted := (*lead, *self.shape)):
            rows = f", and {lead[0]} rows of that make {wanted}" if lead else ""
            raise SpaceError(f"{self.name} has shape {array.shape}, but its space has shape {self.shape}{rows}")
        if array.dtype == self.dtype:
            return array
        with np.errstate(all="ignore"):
            result = array.astype(self.dtype)
        if self.dtype.kind != "f" and not np.array_equal(result, array):
            raise SpaceError(f"{self.name} holds {array[result != array].flat[0]}, which is not a {self.dtype} value")
        return result


@dataclass(frozen=True, eq=False)
class Layout:
    space: Space
    leaves: tuple[Leaf, ...]

    @cached_property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves)

    def empty(self, *lead: int) -> Arrays:
        return [leaf.empty(*lead) for leaf in self.leaves]

    def pick(self, value: Any) -> list[Any]:
        """The parts of a nested value, in the sequence of `leaves`."""
        parts = []
        for leaf in self.leaves:
            part = value
            try:
                for key in leaf.path:
                    part = part[key]
            except (LookupError, TypeError):
                raise SpaceError(f"{leaf.name} is in the space but missing from the value") from None
            parts.append(part)
        return parts

    def flatten(self, value: Any, *lead: int) -> Arrays:
        """A value as arrays of the space's dtypes, which may share its memory. `lead` is a batch's length."""
        return [leaf.cast(part, *lead) for leaf, part in zip(self.leaves, self.pick(value), strict=True)]

    def nest(self, parts: Sequence[Any]) -> Any:
        return _nest(self.space, iter(parts))


def _nest(space: Space, parts: Iterator[Any]) -> Any:
    if not space.children:
        return next(parts)
    children = [_nest(child, parts) for child in space.children]
    return dict(zip(space.keys, children, strict=True)) if space.kind == "dict" else tuple(children)


def layout(space: Space, name: str) -> Layout:
    """Checks a space that may have come from a peer."""
    try:
        return Layout(space, tuple(_leaves(space, (), name)))
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"malformed space for {name}: {error}") from None


def sampled(actions: Layout) -> Layout:
    """The layout of actions as rows keep them: a Gaussian sample is a float, whatever the env takes."""
    wide = [
        replace(leaf, dtype=np.result_type(leaf.dtype if leaf.dtype.kind == "f" else np.float32, np.float32))
        if leaf.kind == "box"
        else leaf
        for leaf in actions.leaves
    ]
    return Layout(actions.space, tuple(wide))


def _leaves(space: Space, path: tuple[str | int, ...], name: str) -> Iterator[Leaf]:
    if space.kind in ("dict", "tuple"):
        if not space.children or len(path) >= MAX_DEPTH:
            raise ValueError("it is empty or nested too deeply")
        for key, child in zip(space.keys, space.children, strict=True):
            yield from _leaves(child, (*path, key), f"{name}[{key!r}]")
        return
    dtype = np.dtype(space.dtype)
    if space.children or dtype.kind not in "biuf" or not 0 < math.prod(space.shape) <= MAX_VALUE_BYTES:
        raise ValueError(f"{space.dtype} values of shape {space.shape}")
    bounds = [np.frombuffer(raw, dtype) for raw in (space.low, space.high)]
    low, high = (np.broadcast_to(b.reshape(space.shape if b.size > 1 else ()), space.shape) for b in bounds)
    yield Leaf(path, name, space.kind, dtype, space.shape, low, high)


def describe(space: Any, name: str) -> Space:
    """A Gymnasium space as data. `name` is what messages call it."""
    described = _describe(space, name, 0)
    if (size := layout(described, name).nbytes) > MAX_VALUE_BYTES:
        raise SpaceError(f"one value of {name} takes {size:,} bytes; the limit is {MAX_VALUE_BYTES:,}. Shrink it.")
    return described


def _describe(space: Any, name: str, depth: int) -> Space:
    if isinstance(space, gym.Dict | gym.Tuple):
        items = list(space.spaces.items() if isinstance(space, gym.Dict) else enumerate(space.spaces))
        if not items or depth >= MAX_DEPTH:
            raise SpaceError(f"{name} is empty or nested more than {MAX_DEPTH} deep. Remove or flatten it.")
        keys: tuple[Any, ...] = tuple(key for key, _ in items)
        if not all(isinstance(key, str | int) for key in keys):
            raise SpaceError(f"{name} has the keys {keys}. Use strings or integers.")
        children = tuple(_describe(child, f"{name}[{key!r}]", depth + 1) for key, child in items)
        return Space("dict" if isinstance(space, gym.Dict) else "tuple", keys=keys, children=children)
    if isinstance(space, gym.Box):
        return _leaf("box", space, name, space.low, space.high)
    if isinstance(space, gym.Discrete):
        return _leaf("discrete", space, name, space.start, space.start + (space.n - 1))
    if isinstance(space, gym.MultiDiscrete):
        return _leaf("multi_discrete", space, name, space.start, space.start + (space.nvec - 1))
    if isinstance(space, gym.MultiBinary):
        return _leaf("multi_binary", space, name, 0, 1)
    raise SpaceError(
        f"{name} is a {type(space).__module__}.{type(space).__name__}, which rollmq cannot carry. Wrap the env so "
        "that it uses Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
    )


def _leaf(kind: Any, space: gym.Space, name: str, low: Any, high: Any) -> Space:
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    if not 0 < math.prod(shape) <= MAX_VALUE_BYTES:
        raise SpaceError(f"{name} has shape {shape}; it needs 1 to {MAX_VALUE_BYTES:,} entries. Remove or shrink it.")
    bounds = [np.asarray(bound, dtype).ravel() for bound in (low, high)]
    low, high = ((b[:1] if (b == b[0]).all() else b).tobytes() for b in bounds)
    return Space(kind, dtype.name, shape, low, high)


def to_gym(space: Space) -> gym.Space:
    children = [to_gym(child) for child in space.children]
    if space.kind == "dict":
        return gym.Dict(list(zip(space.keys, children, strict=True)))  # type: ignore[arg-type]
    if space.kind == "tuple":
        return gym.Tuple(children)
    (leaf,) = layout(space, "space").leaves
    if space.kind == "box":
        return gym.Box(leaf.low.copy(), leaf.high.copy(), leaf.shape, leaf.dtype.type)
    if space.kind == "discrete":
        typed: Any = {} if leaf.dtype == np.int64 else {"dtype": leaf.dtype.type}  # Gymnasium 1.1 has no such keyword
        return gym.Discrete(leaf.counts[0], start=int(leaf.low), **typed)
    if space.kind == "multi_discrete":
        return gym.MultiDiscrete(np.reshape(leaf.counts, leaf.shape), leaf.dtype.type, start=leaf.low.copy())
    return gym.MultiBinary(leaf.shape[0] if len(leaf.shape) == 1 else leaf.shape)


def show(spaces: EnvSpaces) -> str:
    """For messages."""
    pairs = spaces.policies.values()
    try:
        return " and ".join(f"obs {to_gym(p.observation)!s:.300}, action {to_gym(p.action)!s:.300}" for p in pairs)
    except (AssertionError, TypeError, ValueError) as error:
        raise ProtocolError(f"malformed spaces: {error}") from None
