"""One class for each kind of space that holds other spaces."""

from collections.abc import Sequence
from typing import Any, Protocol, TypedDict

from gymnasium import spaces as gym

Keys = Sequence[Any]


class Container(Protocol):
    GYM_TYPE: type
    JSON_TYPE: type  # of the entry "spaces" in a spaces file, and of a value
    JSON_TYPE_NAME: str

    def items(self, parts: Any) -> list[tuple[Any, Any]]:
        """The keys and parts of a Gymnasium space's `spaces`, or of their JSON."""

    def nest(self, keys: Keys, parts: Sequence[Any]) -> Any:
        """A value of the space."""

    def nest_json(self, keys: Keys, parts: Sequence[Any]) -> Any: ...

    def json_annotation(self, keys: Keys, parts: Sequence[Any]) -> Any:
        """The type that validates a value in JSON, given the types of its parts."""

    def json_path(self, key: Any) -> str:
        """How a message about a spaces file names a part."""

    def to_gym(self, keys: Keys, parts: Sequence[gym.Space]) -> gym.Space: ...


class DictContainer(Container):
    GYM_TYPE = gym.Dict
    JSON_TYPE = dict
    JSON_TYPE_NAME = "an object"

    def items(self, parts: Any) -> list[tuple[Any, Any]]:
        return list(parts.items())

    def nest(self, keys: Keys, parts: Sequence[Any]) -> Any:
        return dict(zip(keys, parts, strict=True))

    def nest_json(self, keys: Keys, parts: Sequence[Any]) -> Any:
        return dict(zip(map(str, keys), parts, strict=True))

    def json_annotation(self, keys: Keys, parts: Sequence[Any]) -> Any:
        return TypedDict("Dict", self.nest_json(keys, parts))  # type: ignore[operator]

    def json_path(self, key: Any) -> str:
        return f".{key}"

    def to_gym(self, keys: Keys, parts: Sequence[gym.Space]) -> gym.Space:
        return gym.Dict(list(zip(keys, parts, strict=True)))  # from a dict, Gymnasium would sort the keys


class TupleContainer(Container):
    GYM_TYPE = gym.Tuple
    JSON_TYPE = list
    JSON_TYPE_NAME = "a list"

    def items(self, parts: Any) -> list[tuple[Any, Any]]:
        return list(enumerate(parts))

    def nest(self, keys: Keys, parts: Sequence[Any]) -> Any:
        return tuple(parts)

    def nest_json(self, keys: Keys, parts: Sequence[Any]) -> Any:
        return list(parts)

    def json_annotation(self, keys: Keys, parts: Sequence[Any]) -> Any:
        return tuple[*parts]  # type: ignore[valid-type]

    def json_path(self, key: Any) -> str:
        return f"[{key}]"

    def to_gym(self, keys: Keys, parts: Sequence[gym.Space]) -> gym.Space:
        return gym.Tuple(parts)


CONTAINER_KINDS: dict[Any, Container] = {"dict": DictContainer(), "tuple": TupleContainer()}
