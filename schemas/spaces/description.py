"""Spaces as plain data, which is how they travel and how they are stored."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DEFAULT_POLICY = "default"  # the name of a run's only policy
DEFAULT_MAX_ITEMS = 64  # of a sequence


class Space(Struct, frozen=True, omit_defaults=True):
    """One Gymnasium space. A bound holds raw values of `dtype`: either one for all entries, or one for each."""

    kind: Literal["box", "discrete", "multi_discrete", "multi_binary", "text", "dict", "tuple", "sequence"]
    dtype: str = ""
    shape: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    low: bytes = b""
    high: bytes = b""
    keys: tuple[str | int, ...] = ()
    children: tuple["Space", ...] = ()  # a sequence has one, which is the space of its items
    limit: Annotated[int, Meta(ge=0)] = 0  # the most items of a sequence, or the greatest length of a text
    min_length: Annotated[int, Meta(ge=0)] = 0  # of a text
    charset: str = ""  # a text without one may have any characters, and its limit counts their bytes
    stack: bool = False  # an env gives this sequence as arrays with a row for each item

    @property
    def varies(self) -> bool:
        """Whether it has a text or a sequence in it, whose values vary in size."""
        return self.kind in ("text", "sequence") or any(child.varies for child in self.children)


class Spaces(Struct, frozen=True):
    observation: Space
    action: Space


class EnvSpaces(Struct, frozen=True):
    policies: dict[str, Spaces]  # only DEFAULT_POLICY, unless agents are mapped to policies
    multi_agent: bool = False

    @property
    def varies(self) -> bool:
        return any(pair.observation.varies for pair in self.policies.values())
