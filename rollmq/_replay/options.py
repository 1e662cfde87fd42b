"""What the user has asked of `rollmq replay`."""

from dataclasses import dataclass, field
from typing import IO, Any


@dataclass(frozen=True)
class Options:
    env: str | None = None
    env_args: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    video: str | None = None
    pdb: bool = False
    yes: bool = False
    stack_file: IO[str] | None = None  # takes the stack of a call that hangs, in place of stderr
