"""Finds tensors that an ONNX graph keeps in other files. Workers have no `onnx` package, so this reads the bytes."""

from collections.abc import Iterator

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


def names_files(model: bytes) -> bool:
    """Raises ValueError for bytes that it cannot follow."""
    if b"location" not in model:  # the key under which a path is given
        return False
    pending = [("model", memoryview(model))]
    while pending:
        kind, data = pending.pop()
        if kind == "file":
            return True
        pending += [(_FIELDS[kind][number], part) for number, part in _parts(data) if number in _FIELDS[kind]]
    return False


def _parts(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag >> 32 or (wire := tag & 7) not in (0, 1, 2, 5):
            raise ValueError("an unknown kind of field")
        value, at = _varint(data, at) if wire in (0, 2) else (0, at + (8 if wire == 1 else 4))
        if wire == 2:
            yield tag >> 3, data[at : (at := at + value)]
    if at > len(data):
        raise ValueError("a torn field")


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise ValueError("a torn number")
