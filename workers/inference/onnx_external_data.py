"""Finds tensors that an ONNX graph keeps in other files. Workers lack `onnx`, so protobuf reads it untyped."""

from typing import Any

# For each kind of message, the fields that can lead to a tensor.
_FIELDS = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "file"},
}


_LENGTH_DELIMITED = 2  # the wire type of a nested message


def has_external_data(model: bytes) -> bool:
    """Raises protobuf's DecodeError for bytes that are not a message."""
    if b"location" not in model:  # the key under which a path is given
        return False
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    pending = [("model", model)]
    while pending:
        kind, data = pending.pop()
        if kind == "file":
            return True
        fields: Any = UnknownFieldSet(Empty.FromString(data))
        for one in fields:
            if one.field_number in _FIELDS[kind] and one.wire_type == _LENGTH_DELIMITED:
                pending.append((_FIELDS[kind][one.field_number], one.data))
    return False
