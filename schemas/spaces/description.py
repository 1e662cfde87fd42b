"""Spaces as plain data, which is how they travel and how they are stored."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

DEFAULT_POLICY = "default"  # the name of a run's only policy


class Space(Struct, frozen=True, omit_defaults=True):
    """One Gymnasium space. A bound holds raw values of `dtype`: either one for all entries, or one for each."""

    kind: Literal["box", "discrete", "multi_discrete", "multi_binary", "dict", "tuple"]
    dtype: str = ""
    shape: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    low: bytes = b""
    high: bytes = b""
    keys: tuple[str | int, ...] = ()
    children: tuple["Space", ...] = ()


class Spaces(Struct, frozen=True):
    observation: Space
    action: Space


class EnvSpaces(Struct, frozen=True):
    policies: dict[str, Spaces]  # only DEFAULT_POLICY, unless agents are mapped to policies
    multi_agent: bool = False
