"""From Gymnasium's spaces to their description as data, and back."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.spaces.containers import CONTAINER_KINDS
from rollmq.schemas.spaces.description import DEFAULT_MAX_ITEMS, EnvSpaces, Space, Spaces
from rollmq.schemas.spaces.layout import MAX_DEPTH, Layout, check_space, layout
from rollmq.schemas.spaces.leaves import DEFAULT_TEXT_BYTES, LEAF_KINDS, MAX_VALUE_BYTES, AnyText, TextLeaf
from rollmq.schemas.spaces.sequences import PADDED_KEYS, BoundedSequence


def describe(space: Any, name: str, max_items: int = DEFAULT_MAX_ITEMS) -> Space:
    """A Gymnasium space as data. `name` is what messages call it."""
    described = _describe(space, name, 0, max_items)
    if (size := layout(described, name).nbytes) > MAX_VALUE_BYTES:
        fix = "Shrink it, or lower --max-items." if _has_sequence(described) else "Shrink it."
        raise SpaceError(f"one value of {name} takes {size:,} bytes; the limit is {MAX_VALUE_BYTES:,}. {fix}")
    return described


def describe_action(space: Any, name: str = "action_space") -> Space:
    if (described := describe(space, name, max_items=1)).varies:
        raise SpaceError(
            f"{name} has a Text or a Sequence in it, and only observations may vary in size. Give the actions a "
            "fixed size, such as a MultiDiscrete with an entry for each place."
        )
    return described


def describe_both(observation: Any, action: Any, max_items: int = DEFAULT_MAX_ITEMS, whose: str = "") -> Spaces:
    obs = describe(observation, f"{whose}observation_space", max_items)
    return Spaces(obs, describe_action(action, f"{whose}action_space"))


def observation_layout(space: Any) -> Layout:
    """For a network, which takes sequences of any length."""
    return layout(describe(space, "observation_space", max_items=1), "obs")


def action_layout(space: Any) -> Layout:
    """From a Gymnasium space. A layout is returned as it is."""
    return space if isinstance(space, Layout) else layout(describe_action(space), "action")


def _describe(space: Any, name: str, depth: int, max_items: int) -> Space:
    if isinstance(space, gym.Sequence):
        return _describe_sequence(space, name, depth, max_items)
    if (
        isinstance(space, gym.Space)
        and space.dtype is not None
        and np.dtype(space.dtype).kind == "U"
        and not space.shape
    ):
        return _describe_text(space, name)
    for kind, container in CONTAINER_KINDS.items():
        if isinstance(space, container.GYM_TYPE):
            return _describe_container(kind, space, name, depth, max_items)
    for kind, leaf_type in LEAF_KINDS.items():
        if isinstance(space, leaf_type.GYM_TYPE):
            return _describe_leaf(kind, space, name)
    is_key = depth == 1 and name.endswith("']") and "observation_space[" in name
    raise SpaceError(
        f"{name} is a {type(space).__module__}.{type(space).__name__}, which rollmq cannot carry. Wrap the env so "
        "that it uses Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict, Tuple or Sequence of "
        "them." + " Or leave that key out, with --drop-obs KEY." * is_key
    )


def _describe_text(space: Any, name: str) -> Space:
    """Gymnasium's Text, or any other space whose dtype is `str`, such as MiniGrid's mission."""
    max_length = getattr(space, "max_length", DEFAULT_TEXT_BYTES)
    if not (isinstance(max_length, int | np.integer) and 0 < max_length <= MAX_VALUE_BYTES // 4):
        raise SpaceError(f"{name} has a max_length of {max_length!r}. Make it 1 to {MAX_VALUE_BYTES // 4:,}.")
    if not isinstance(space, gym.Text):
        return TextLeaf.describe(int(max_length), 0, "")
    return TextLeaf.describe(space.max_length, space.min_length, "" if isinstance(space, AnyText) else space.characters)


def _describe_sequence(space: gym.Sequence, name: str, depth: int, max_items: int) -> Space:
    if depth >= MAX_DEPTH:
        raise SpaceError(f"{name} is nested more than {MAX_DEPTH} deep. Remove or flatten it.")
    item = _describe(space.feature_space, f"{name}.feature_space", depth + 1, max_items)
    if _has_sequence(item):
        raise SpaceError(f"{name} has a Sequence within a Sequence. Give the inner one a fixed size.")
    if set(item.keys) == set(PADDED_KEYS):
        raise SpaceError(f"the items of {name} have the keys {PADDED_KEYS}, which mark a padded sequence. Rename one.")
    limit = space.max_items if isinstance(space, BoundedSequence) else max_items
    return Space("sequence", children=(item,), limit=limit, stack=bool(space.stack))


def _has_sequence(space: Space) -> bool:
    return space.kind == "sequence" or any(map(_has_sequence, space.children))


def _describe_container(kind: Any, space: Any, name: str, depth: int, max_items: int) -> Space:
    items = CONTAINER_KINDS[kind].items(space.spaces)
    if not items or depth >= MAX_DEPTH:
        raise SpaceError(f"{name} is empty or nested more than {MAX_DEPTH} deep. Remove or flatten it.")
    keys = tuple(key for key, _ in items)
    if not all(isinstance(key, str | int) for key in keys):
        raise SpaceError(f"{name} has the keys {keys}. Use strings or integers.")
    children = tuple(_describe(child, f"{name}[{key!r}]", depth + 1, max_items) for key, child in items)
    return Space(kind, keys=keys, children=children)


def _describe_leaf(kind: Any, space: Any, name: str) -> Space:
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    if not 0 < math.prod(shape) <= MAX_VALUE_BYTES:
        raise SpaceError(f"{name} has shape {shape}; it needs 1 to {MAX_VALUE_BYTES:,} entries. Remove or shrink it.")
    bounds = [np.asarray(bound, dtype).ravel() for bound in LEAF_KINDS[kind].gym_bounds(space)]
    low, high = ((bound[:1] if (bound == bound[0]).all() else bound).tobytes() for bound in bounds)
    return Space(kind, dtype.name, shape, low, high)


def to_gym(space: Space) -> gym.Space:
    check_space(space, "space")
    try:
        return _to_gym(space)
    except (AssertionError, OverflowError, TypeError, ValueError) as error:
        raise ProtocolError(f"malformed space: {error!s:.300}") from None


def _to_gym(space: Space) -> gym.Space:
    if space.kind == "sequence":
        return BoundedSequence(_to_gym(space.children[0]), space.limit, space.stack)
    if container := CONTAINER_KINDS.get(space.kind):
        return container.to_gym(space.keys, [_to_gym(child) for child in space.children])
    (leaf,) = layout(space, "space").leaves
    return leaf.to_gym()


def format_spaces(spaces: EnvSpaces) -> str:
    """For messages."""
    pairs = spaces.policies.values()
    text = " and ".join(f"obs {to_gym(p.observation)!s:.300}, action {to_gym(p.action)!s:.300}" for p in pairs)
    return " ".join(text.split())  # NumPy pads the bounds into columns
