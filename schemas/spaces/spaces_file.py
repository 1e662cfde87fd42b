"""The spaces file: spaces as people write them in JSON, for external simulators."""

from typing import Any

from gymnasium import spaces as gym

from rollmq.schemas.errors import SpaceError, suggest
from rollmq.schemas.spaces.containers import CONTAINER_KINDS
from rollmq.schemas.spaces.description import DEFAULT_MAX_ITEMS, DEFAULT_POLICY, EnvSpaces, Space, Spaces
from rollmq.schemas.spaces.gymnasium_spaces import describe, describe_action
from rollmq.schemas.spaces.layout import MAX_DEPTH, layout
from rollmq.schemas.spaces.leaves import LEAF_KINDS, MAX_VALUE_BYTES
from rollmq.schemas.spaces.sequences import BoundedSequence

FORMAT = 1
VARYING_FORMAT = 2  # is written for a text or a sequence, so that an older client asks for an upgrade


def read_spaces(value: Any, max_items: int = DEFAULT_MAX_ITEMS) -> EnvSpaces:
    several = isinstance(value, dict) and "policies" in value
    _check_keys(value, "the file", ("policies",) if several else ("observation", "action"), ("format", "multi_agent"))
    if value.get("format", FORMAT) not in (FORMAT, VARYING_FORMAT):
        raise SpaceError(
            f"it has format {value['format']!r}, and this rollmq reads {FORMAT} and {VARYING_FORMAT}. "
            "Write one of these, or upgrade rollmq"
        )
    if not isinstance(multi_agent := value.get("multi_agent", several), bool):
        raise SpaceError("multi_agent must be true or false")
    if not several:
        return EnvSpaces({DEFAULT_POLICY: _pair(value, "", max_items)}, multi_agent)
    if not isinstance(policies := value["policies"], dict) or not policies:
        raise SpaceError("policies must be an object with an entry for each policy's name")
    for name, pair in policies.items():
        _check_keys(pair, f"policies.{name}", ("observation", "action"), ())
    pairs = {name: _pair(pair, f"policies.{name}.", max_items) for name, pair in sorted(policies.items())}
    return EnvSpaces(pairs, multi_agent)


def _pair(value: dict[str, Any], where: str, max_items: int) -> Spaces:
    obs, action = (_space(value[key], where + key, 0) for key in ("observation", "action"))
    return Spaces(describe(obs, f"{where}observation", max_items), describe_action(action, f"{where}action"))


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
    if (kind := _kind(value["type"], where)) == "sequence":
        return _sequence(value, where, depth)
    if container := CONTAINER_KINDS.get(kind):
        _check_keys(value, where, ("type", "spaces"), ())
        if not isinstance(value["spaces"], container.JSON_TYPE):
            raise SpaceError(f"{where}.spaces must be {container.JSON_TYPE_NAME}")
        items = container.items(value["spaces"])
        parts = [_space(part, where + container.json_path(key), depth + 1) for key, part in items]
        return container.GYM_TYPE(container.nest([key for key, _ in items], parts))
    leaf_type = LEAF_KINDS[kind]
    _check_keys(value, where, ("type", *leaf_type.REQUIRED_KEYS), leaf_type.OPTIONAL_KEYS)
    try:
        return leaf_type.gym_from_json(value)
    except (AssertionError, OverflowError, TypeError, ValueError) as error:
        raise SpaceError(f"{where} is not a valid {kind}: {error!s:.300}") from None


def _sequence(value: dict[str, Any], where: str, depth: int) -> gym.Space:
    _check_keys(value, where, ("type", "space"), ("max_items", "stack"))
    item = _space(value["space"], f"{where}.space", depth + 1)
    if not isinstance(stack := value.get("stack", False), bool):
        raise SpaceError(f"{where}.stack must be true or false")
    if "max_items" not in value:
        return gym.Sequence(item, stack=stack)
    if type(limit := value["max_items"]) is not int or not 0 < limit <= MAX_VALUE_BYTES:
        raise SpaceError(f"{where}.max_items must be a whole number from 1 to {MAX_VALUE_BYTES:,}, not {limit!r:.60}")
    return BoundedSequence(item, limit, stack)


def _kind(name: Any, where: str) -> str:
    """Gymnasium's own spelling, such as MultiDiscrete, is taken too."""
    kinds = [*LEAF_KINDS, *CONTAINER_KINDS, "sequence"]
    for kind in kinds:
        if kind.replace("_", "") == str(name).lower().replace("_", ""):
            return kind
    raise SpaceError(f"{where} has the unknown type {name!r}. {suggest(str(name), kinds)}")


def write_spaces(spaces: EnvSpaces) -> dict[str, Any]:
    policies = {
        name: {"observation": write_space(pair.observation), "action": write_space(pair.action)}
        for name, pair in spaces.policies.items()
    }
    written = VARYING_FORMAT if spaces.varies else FORMAT
    return {"format": written, "multi_agent": spaces.multi_agent, "policies": policies}


def write_space(space: Space) -> dict[str, Any]:
    if space.kind == "sequence":
        item = write_space(space.children[0])
        return {"type": space.kind, "space": item, "max_items": space.limit, "stack": space.stack}
    if container := CONTAINER_KINDS.get(space.kind):
        parts = [write_space(child) for child in space.children]
        return {"type": space.kind, "spaces": container.nest_json(space.keys, parts)}
    (leaf,) = layout(space, "space").leaves
    return {"type": space.kind, **leaf.to_json()}
