"""Puts weights into an ONNX model. Protobuf would copy each three times on the way, and this copies it once."""

from collections.abc import Mapping

import numpy as np
import onnx
from google.protobuf.message import Message

_Pieces = list[bytes | memoryview]


def weight_name(tensor: onnx.TensorProto) -> str:
    return tensor.name.removeprefix("policy.")


def with_weights(model: onnx.ModelProto, weights: Mapping[str, np.ndarray]) -> bytes:
    """What the model would serialise to, if those of its initializers that are named here had these values."""
    tensors: list[_Pieces] = []
    for tensor in model.graph.initializer:
        if (value := weights.get(weight_name(tensor))) is None:
            tensors.append([tensor.SerializeToString()])
        else:
            tensors.append(_with_field(tensor, "raw_data", [[np.ascontiguousarray(value).reshape(-1).view("u1").data]]))
    return b"".join(_with_field(model, "graph", [_with_field(model.graph, "initializer", tensors)]))


def _with_field(message: Message, name: str, values: list[_Pieces]) -> _Pieces:
    """A serialised message is its fields in the order of their numbers."""
    number, fields = message.DESCRIPTOR.fields_by_name[name].number, message.ListFields()
    before = type(message)(**{field.name: value for field, value in fields if field.number < number})
    after = type(message)(**{field.name: value for field, value in fields if field.number > number})
    pieces: _Pieces = [before.SerializeToString()]
    for value in values:
        pieces += [_varint(number << 3 | 2), _varint(sum(map(len, value))), *value]
    return [*pieces, after.SerializeToString()]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
