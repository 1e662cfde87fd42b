"""From Gymnasium's spaces to their description as data, and back."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.spaces.containers import CONTAINER_KINDS
from rollmq.schemas.spaces.description import EnvSpaces, Space, Spaces
from rollmq.schemas.spaces.layout import MAX_DEPTH, Layout, layout
from rollmq.schemas.spaces.leaves import LEAF_KINDS, MAX_VALUE_BYTES


def describe(space: Any, name: str) -> Space:
    """A Gymnasium space as data. `name` is what messages call it."""
    described = _describe(space, name, 0)
    if (size := layout(described, name).nbytes) > MAX_VALUE_BYTES:
        raise SpaceError(f"one value of {name} takes {size:,} bytes; the limit is {MAX_VALUE_BYTES:,}. Shrink it.")
    return described


def describe_both(observation: Any, action: Any, whose: str = "") -> Spaces:
    return Spaces(describe(observation, f"{whose}observation_space"), describe(action, f"{whose}action_space"))


def observation_layout(space: Any) -> Layout:
    return layout(describe(space, "observation_space"), "obs")


def action_layout(space: Any) -> Layout:
    """From a Gymnasium space. A layout is returned as it is."""
    return space if isinstance(space, Layout) else layout(describe(space, "action_space"), "action")


def _describe(space: Any, name: str, depth: int) -> Space:
    for kind, container in CONTAINER_KINDS.items():
        if isinstance(space, container.GYM_TYPE):
            return _describe_container(kind, space, name, depth)
    for kind, leaf_type in LEAF_KINDS.items():
        if isinstance(space, leaf_type.GYM_TYPE):
            return _describe_leaf(kind, space, name)
    is_key = depth == 1 and name.endswith("']") and "observation_space[" in name
    raise SpaceError(
        f"{name} is a {type(space).__module__}.{type(space).__name__}, which rollmq cannot carry. Wrap the env so "
        "that it uses Gymnasium's Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
        + " Or leave that key out, with --drop-obs KEY."
        * is_key
    )


def _describe_container(kind: Any, space: Any, name: str, depth: int) -> Space:
    items = CONTAINER_KINDS[kind].items(space.spaces)
    if not items or depth >= MAX_DEPTH:
        raise SpaceError(f"{name} is empty or nested more than {MAX_DEPTH} deep. Remove or flatten it.")
    keys = tuple(key for key, _ in items)
    if not all(isinstance(key, str | int) for key in keys):
        raise SpaceError(f"{name} has the keys {keys}. Use strings or integers.")
    children = tuple(_describe(child, f"{name}[{key!r}]", depth + 1) for key, child in items)
    return Space(kind, keys=keys, children=children)


def _describe_leaf(kind: Any, space: Any, name: str) -> Space:
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    if not 0 < math.prod(shape) <= MAX_VALUE_BYTES:
        raise SpaceError(f"{name} has shape {shape}; it needs 1 to {MAX_VALUE_BYTES:,} entries. Remove or shrink it.")
    bounds = [np.asarray(bound, dtype).ravel() for bound in LEAF_KINDS[kind].gym_bounds(space)]
    low, high = ((bound[:1] if (bound == bound[0]).all() else bound).tobytes() for bound in bounds)
    return Space(kind, dtype.name, shape, low, high)


def to_gym(space: Space) -> gym.Space:
    if container := CONTAINER_KINDS.get(space.kind):
        return container.to_gym(space.keys, [to_gym(child) for child in space.children])
    (leaf,) = layout(space, "space").leaves
    return leaf.to_gym()


def format_spaces(spaces: EnvSpaces) -> str:
    """For messages."""
    pairs = spaces.policies.values()
    try:
        text = " and ".join(f"obs {to_gym(p.observation)!s:.300}, action {to_gym(p.action)!s:.300}" for p in pairs)
    except (AssertionError, TypeError, ValueError) as error:
        raise ProtocolError(f"malformed spaces: {error}") from None
    return " ".join(text.split())  # NumPy pads the bounds into columns
