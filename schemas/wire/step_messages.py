"""The messages of a run whose caller steps the envs. They travel over ZeroMQ, as MessagePack.

Arguments and values are encoded by `plain_values`, so that they can be logged and passed on without being read.
"""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct, msgpack

from rollmq.schemas.errors import ProtocolError, UsageError
from rollmq.schemas.wire import plain_values

STEP_PROTOCOL = 1
TERMINATED, TRUNCATED = 1, 2  # the bits of an end code

# "autostep" is a step, and a reset too if that ends the episode. "restore" brings a `Replay`.
Kind = Literal["reset", "step", "autostep", "access", "restore"]
# "call" calls an attribute if it can be called. "set" looks for the wrapper that has it, and "set_outer" does not.
Access = Literal["get", "has", "call", "method", "set", "set_outer", "wrappers"]

# These take another attribute's name, which is checked in turn.
_INDIRECT = ("get_wrapper_attr", "has_wrapper_attr", "set_wrapper_attr")


class Call(Struct, array_like=True, gc=False):
    slot: int
    token: int
    kind: Kind
    argument: bytes  # (seed, options), an action, or (access, name, args, kwargs)


class Request(Struct, array_like=True):
    """From the learner to one worker, repeated until it is answered. A worker carries out each number once."""

    incarnation: str
    number: int
    calls: list[Call]


class Outcome(Struct, array_like=True, gc=False):
    """Of one step or reset."""

    obs: memoryview  # of the reply, so that an image is copied only into its batch
    bare: bool  # `obs` has only the entries of an array that has the space's shape and dtype
    reward: float
    end: int
    info: bytes  # empty for an empty dict
    checksum: int  # of the episode so far, apart from its infos
    generator: bytes  # the state of `np_random` before a reset that had no seed
    numbers: bytes = b""  # after a reset, the env's numeric attributes that have changed since it was built


class Answer(Struct, array_like=True, gc=False):
    slot: int
    token: int
    outcomes: list[Outcome]
    value: bytes = b""  # of an access
    called: bool = False  # whether the access may have changed the env
    raised: str = ""  # the type of the exception that an access ended in
    remark: str = ""  # that exception's text, how a replay differed, or which keys an info has lost


class Reply(Struct, array_like=True):
    """It has no answer for an env that has failed, or whose lease has ended."""

    incarnation: str
    number: int
    answers: list[Answer]


class Entry(Struct, array_like=True, gc=False):
    """One call in a replay log."""

    kind: Kind
    argument: bytes
    generator: bytes = b""


class Episode(Struct, array_like=True):
    entries: list[Entry]
    checksum: int
    numbers: bytes = b""  # of its reset's outcome


class Replay(Struct, array_like=True):
    """Brings a fresh env to where the lost one stood."""

    step: int
    prelude: list[Entry]  # calls from before the episodes, whose effects may have lasted
    episodes: list[Episode]
    skips_steps: bool  # the episodes do not reach back to the env's start
    large: dict[bytes, bytes] = {}  # by their hash: the arguments, and resets' options, that entries name in that way

    def argument_of(self, entry: Entry) -> bytes:
        if not self.large or entry.kind not in ("reset", "access"):
            return entry.argument
        if entry.kind == "access":
            return self.large.get(entry.argument, entry.argument)
        seed, options = plain_values.decode(entry.argument)
        if isinstance(options, bytes) and options in self.large:
            return plain_values.encode((seed, plain_values.decode(self.large[options])))
        return entry.argument


_decoders: dict[type, msgpack.Decoder] = {kind: msgpack.Decoder(kind) for kind in (Request, Reply, Replay)}


def encode(message: Request | Reply | Replay) -> bytes:
    return msgpack.encode(message)


def decode_request(data: bytes) -> Request:
    return _decode(Request, data)


def decode_reply(data: bytes | memoryview) -> Reply:
    return _decode(Reply, data)


def decode_replay(data: bytes) -> Replay:
    return _decode(Replay, data)


def _decode(kind: type, data: bytes | memoryview) -> Any:
    try:
        return _decoders[kind].decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ProtocolError(f"malformed {kind.__name__.lower()}: {error}") from None


def reached_attribute(name: object, args: Sequence = ()) -> str:
    """The attribute that an access of `name` with these arguments reads, calls or sets, which must be public."""
    if isinstance(name, str) and name in _INDIRECT and args:
        name = args[0]
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_") or name in _INDIRECT:
        raise UsageError(
            f"{name!r:.80} is not the name of one of the env's own public attributes, and workers give access to no "
            "other. Add a public method or property to the env."
        )
    return name
