"""The text that a client keeps beside an event: what a gateway decided, so that another can make the same row of it."""

import base64
import binascii
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.spaces.json_values import read_value
from rollmq.schemas.spaces.layout import Arrays, Layout
from rollmq.schemas.wire.client_protocol import Number, Whole


class Began(Struct, array_like=True, tag=1, gc=False):
    flush_epoch: Whole
    task: Whole


class Acted(Struct, array_like=True, tag=2, gc=False):
    learner: str  # a mark of the incarnation that the step is for; empty if it is for none
    t: Whole
    logp: Number = 0.0
    version: Whole = 0
    action: tuple[bytes, ...] = ()  # each leaf as it was sampled; none if the policy failed
    state: bytes = b""

    def arrays(self, layout: Layout) -> tuple[Arrays, np.ndarray | None]:
        """The action and the state. They come from a client, so they are checked."""
        try:
            pairs = zip(layout.leaves, self.action, strict=True)
            leaves = [np.frombuffer(data, leaf.dtype).reshape(leaf.shape) for leaf, data in pairs]
            state = np.frombuffer(self.state, np.float32)
        except ValueError:
            raise ProtocolError("its `keep` does not fit the action space") from None
        if not np.isfinite(state).all():
            raise ProtocolError("its `keep` holds NaN or infinity")
        return read_value(layout, layout.nest(leaves)), state if len(state) else None


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Began | Acted).decode


def write_keep(value: Began | Acted) -> str:
    return binascii.b2a_base64(_encode(value), newline=False).decode()


def read_keep(text: str, kind: type) -> Any:
    try:
        if isinstance(value := _decode(base64.b64decode(text, validate=True)), kind):
            return value
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    raise ProtocolError("its `keep` is not what a gateway gave for it")
