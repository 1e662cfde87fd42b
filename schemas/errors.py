"""Every error that rollmq raises."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of all rollmq errors."""


class UsageError(Error):
    """A setting or an argument is wrong."""


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""


class EnvError(Error):
    """An env failed. `traceback` is the env's own, as text; `task` is the index of one that it rejected."""

    def __init__(
        self, message: str, slot: int | None = None, host: str = "", traceback: str = "", task: int | None = None
    ) -> None:
        super().__init__(f"{message}\n{traceback}".rstrip())
        self.slot = slot
        self.host = host
        self.traceback = traceback
        self.task = task


class SpaceError(Error):
    """A space is not supported, or a value does not fit its space."""


class ProtocolError(Error):
    """A peer sent something that the wire format forbids."""


class VersionMismatch(ProtocolError):
    """A peer speaks another version of the protocol."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown name"."""
    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def sentence(text: str) -> str:
    """An error that is meant to be quoted within another has no full stop."""
    return text if text.endswith((".", "?")) else f"{text}."


def printable(text: str, keep: str = "\n\t") -> str:
    """Text from a file or a peer must not steer the terminal."""
    return "".join(character if character.isprintable() or character in keep else "?" for character in text)


def check_format(what: object, found: int, newest: int) -> None:
    """Refuses a stored file that a newer rollmq wrote. `what` names it."""
    if found > newest:
        raise Error(f"{what} has format {found}, and this rollmq reads up to {newest}. Upgrade it.")
