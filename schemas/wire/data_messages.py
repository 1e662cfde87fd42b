"""A data message on the wire: a header, then two Arrow IPC streams for each policy."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from rollmq.schemas.arrow_columns import Place, from_arrow, nested_from_arrow, nested_to_arrow, places_of, to_arrow
from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.rows import MASK, PolicyLayouts, Rows, breaks, no_rows
from rollmq.schemas.spaces.layout import Arrays
from rollmq.schemas.wire import episode_values, messages
from rollmq.schemas.wire.episode_values import EPISODE_VALUES
from rollmq.schemas.wire.messages import Codec, DataMessage, OptionalColumns
from rollmq.schemas.wire.orders import SLOT_BLOCK
from rollmq.schemas.wire.run_spec import RunSpec

MAX_DATA_MESSAGE_BYTES = 64 << 20
_END_BYTES = 8  # of the marker that ends an Arrow stream

MAX_KNOWN_HEADS, MAX_HEAD_BYTES = 256, 1 << 16

Frames = Sequence[bytes | memoryview]


class _Expected(NamedTuple):
    """What one of a policy's two frames must be."""

    schema: pa.Schema
    names: list[str]
    usual: bytes  # that this pyarrow writes for the schema, which are quicker to compare than to parse
    places: dict[tuple[bytes, int], list[list[Place]]]  # for each column, by a frame's head and its size


def codec_for(spec: RunSpec, layouts: Sequence[PolicyLayouts]) -> Codec:
    """Stacked images repeat those of the row before, so LZ4 sends each once, and for less than a copy costs."""
    if spec.compress != "auto":
        return spec.compress
    leaves = [leaf for one in layouts for leaf in one.obs.leaves]
    return "lz4" if any(leaf.dtype == np.uint8 and leaf.size >= 1024 for leaf in leaves) else "none"


def optional_columns_of(rows: Rows, layouts: PolicyLayouts) -> OptionalColumns:
    mask, state = (rows.columns[name].shape[1] if name in rows.columns else 0 for name in (MASK, "state"))
    shapes = tuple(rows.columns[key].shape[1:] for key in layouts.info_keys)
    return OptionalColumns(mask, state, shapes if any(shapes) else ())


def encode(message: DataMessage, rows: Sequence[Rows], layouts: Sequence[PolicyLayouts]) -> Frames:
    records = [record for pair in zip(rows, layouts, strict=True) for record in _records(*pair)]
    frames = list(map(_write, records))
    if not any(fragment.external for fragment in message.fragments):  # a gateway's clients send no `info`
        values = tuple(episode_values.encode(one.columns.get(EPISODE_VALUES)) for one in rows)
        message = replace(message, episode_values=values)
    if message.codec != "none":
        message = replace(message, sizes=tuple(map(len, frames)))
        frames = [memoryview(pa.compress(frame, message.codec)) for frame in frames]
    return [messages.encode(message), *frames]


def decode_header(frames: Frames) -> DataMessage:
    if not isinstance(message := messages.decode(frames[0]), DataMessage):
        raise ProtocolError("malformed data message: its first frame is another kind of message")
    return message


def decode_rows(message: DataMessage, frames: Frames, layouts: Sequence[PolicyLayouts]) -> list[Rows]:
    """The rows of each policy, checked against the header."""
    if (size := sum(map(len, frames))) > MAX_DATA_MESSAGE_BYTES:
        raise ProtocolError(f"oversized data message: {size:,} bytes, and the limit is {MAX_DATA_MESSAGE_BYTES:,}")
    if {len(message.optional_columns), (len(frames) - 1) / 2, *(len(f.rows) for f in message.fragments)} != {
        len(layouts)
    }:
        raise ProtocolError("malformed data message: it needs a row count and two Arrow frames for each policy")
    if len(message.episode_values) not in (0, len(layouts)):
        raise ProtocolError("malformed data message: it has the episodes' values for only some policies")
    if message.codec != "none":
        frames = _inflate(message, frames)
    result = []
    for index, (optional_columns, policy) in enumerate(zip(message.optional_columns, layouts, strict=True)):
        schemas = _schemas(policy, optional_columns)
        try:
            pair = frames[1 + 2 * index :]
            steps, ends = _padded_columns(pair, schemas, policy) if policy.obs.varies else map(_columns, pair, schemas)
            (*plain, obs, action), ((next_at,), next_obs) = steps, ends
        except (pa.ArrowException, OSError, EOFError, ValueError, struct.error) as error:
            raise ProtocolError(f"malformed Arrow frame: {error}") from None
        columns = {name: column for name, (column,) in zip(schemas[0].names, plain, strict=False)}
        result.append(Rows(columns, obs, action, next_at, next_obs))
        _check(result[-1], policy, message, index)
        count, keys = len(result[-1]), len(policy.episode_keys)
        if not message.episode_values:
            columns[EPISODE_VALUES] = episode_values.unreported(count, keys)
        elif data := message.episode_values[index]:
            columns[EPISODE_VALUES] = episode_values.decode(data, count, keys)
    return result


def _columns(frame: bytes | memoryview, expected: _Expected) -> list[Arrays]:
    """The leaves of each column.

    A frame's head is its schema and its batch's metadata. Where all columns have a fixed size, that alone decides
    whether the frame is valid, and where its numbers lie. So Arrow, which takes long over a small frame, reads it once.
    """
    start = len(expected.usual) + 8  # of the metadata, after a marker and its length
    stop = start + int.from_bytes(frame[start - 4 : start], "little")
    key = head, _ = bytes(frame[: min(stop, MAX_HEAD_BYTES)]), len(frame)
    if not (known := expected.places.get(key)):
        buffer = pa.py_buffer(frame)
        columns = _read(buffer, expected).columns
        if "agent" in expected.names or len(head) < stop or not head.startswith(expected.usual + b"\xff" * 4):
            return list(map(from_arrow, columns))
        found = [places_of(column, buffer) for column in columns]
        if not all(map(all, found)):
            return list(map(from_arrow, columns))
        if len(expected.places) >= MAX_KNOWN_HEADS:
            expected.places.clear()
        known = expected.places[key] = [list(filter(None, places)) for places in found]
    return [[place.read(frame) for place in places] for places in known]


def _padded_columns(frames: Frames, schemas: list[_Expected], policy: PolicyLayouts) -> list[list[Arrays]]:
    """Of both frames, where an observation has a text or a sequence."""
    steps, ends = map(_read, frames, schemas)
    if (len(steps) + len(ends)) * policy.obs.nbytes > MAX_DATA_MESSAGE_BYTES:
        raise ProtocolError("oversized data message: its observations are over the limit once they are padded")
    *plain, obs, action = steps.columns
    return [
        [*map(from_arrow, plain), nested_from_arrow(policy.obs, obs), from_arrow(action)],
        [from_arrow(ends.column(0)), nested_from_arrow(policy.obs, ends.column(1))],
    ]


def _inflate(message: DataMessage, frames: Frames) -> Frames:
    if sum(message.sizes) > MAX_DATA_MESSAGE_BYTES:
        raise ProtocolError(f"oversized data message: it inflates to {sum(message.sizes):,} bytes")
    try:
        # A stream yields no more than the declared size, and no byte that the frame does not hold.
        streams = [pa.CompressedInputStream(pa.BufferReader(frame), message.codec) for frame in frames[1:]]
        inflated = [stream.read_buffer(size) for stream, size in zip(streams, message.sizes, strict=True)]
        return [frames[0], *(memoryview(buffer) for buffer in inflated)]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ProtocolError(f"malformed compressed frame: {error}") from None


def _records(rows: Rows, layouts: PolicyLayouts) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    names = [name for name in rows.columns if name != EPISODE_VALUES]  # the header has those
    steps = [
        *(to_arrow(rows.columns[name]) for name in names),
        nested_to_arrow(layouts.obs.space, iter(rows.obs)),
        nested_to_arrow(layouts.action.space, iter(rows.action)),
    ]
    ends = [to_arrow(rows.next_at), nested_to_arrow(layouts.obs.space, iter(rows.next_obs))]
    return (
        pa.RecordBatch.from_arrays(steps, [*names, "obs", "action"]),
        pa.RecordBatch.from_arrays(ends, ["row", "next_obs"]),
    )


@lru_cache(maxsize=64)
def _schemas(layouts: PolicyLayouts, optional_columns: OptionalColumns) -> list[_Expected]:
    shapes = optional_columns.info_shapes
    if len(shapes) not in (0, len(layouts.info_keys)) or any(len(s) > 31 or math.prod(s) > 1 << 24 for s in shapes):
        raise ProtocolError("the shapes of the info columns do not fit the run's --info-key")
    records = _records(no_rows(layouts, optional_columns.mask, optional_columns.state, shapes), layouts)
    return [_Expected(one.schema, one.schema.names, one.schema.serialize().to_pybytes(), {}) for one in records]


def _write(record: pa.RecordBatch) -> memoryview:
    """Into a buffer of the right size, as one that grows copies its content again and again."""
    frame = pa.allocate_buffer(record.schema.serialize().size + pa.ipc.get_record_batch_size(record) + _END_BYTES)
    with pa.ipc.new_stream(pa.FixedSizeBufferWriter(frame), record.schema) as writer:
        writer.write_batch(record)
    return memoryview(frame)


def _read(frame: bytes | memoryview | pa.Buffer, expected: _Expected) -> pa.RecordBatch:
    source, schema, usual = pa.BufferReader(frame), expected.schema, expected.usual
    if bytes(frame[: len(usual)]) == usual:
        source.seek(len(usual))
    elif (first := pa.ipc.read_message(source)).type != "schema":  # pyarrow would read it as one, unchecked
        raise ProtocolError("an Arrow frame does not begin with its schema")
    elif not (found := pa.ipc.read_schema(first)).equals(schema):
        raise ProtocolError(f"the fragments' Arrow schema is not the run's: {found.to_string()!r:.400}")
    message = pa.ipc.read_message(source)
    if message.metadata_version != pa.MetadataVersion.V5 or _compressed(message.metadata.to_pybytes()):
        raise ProtocolError("an Arrow frame is compressed, or older than IPC version 5")
    record = pa.ipc.read_record_batch(message, schema)
    record.validate(full=True)
    return record


def _compressed(metadata: bytes) -> bool:
    """pyarrow would inflate a batch before it could be asked, so look in the flatbuffer."""

    def field(table: int, index: int) -> int:
        vtable = table - struct.unpack_from("<i", metadata, table)[0]
        present = 4 + 2 * index < struct.unpack_from("<H", metadata, vtable)[0]
        return struct.unpack_from("<H", metadata, vtable + 4 + 2 * index)[0] if present else 0

    message = struct.unpack_from("<I", metadata)[0]
    header = message + field(message, 2)  # Message.header
    return field(header + struct.unpack_from("<I", metadata, header)[0], 3) != 0  # RecordBatch.compression


def _check(rows: Rows, layouts: PolicyLayouts, message: DataMessage, policy: int) -> None:
    counts = [fragment.rows[policy] for fragment in message.fragments]
    if sum(counts) != len(rows):
        raise ProtocolError(f"a data message names {sum(counts)} rows and carries {len(rows)}")
    # A message of a large fleet has few rows, for which `count_nonzero` takes a third of the time of `any`.
    spans = [(f.slot, f.slot + (SLOT_BLOCK if f.external else len(f.end.episodes))) for f in message.fragments]
    first, stop = spans[0] if len(spans) == 1 else np.repeat(np.array(spans).reshape(-1, 2), counts, axis=0).T
    if np.count_nonzero((rows.columns["slot"] < first) | (rows.columns["slot"] >= stop)):
        raise ProtocolError("a row's slot is not its fragment's")
    if rows.next_at.tolist() != breaks(rows.columns).nonzero()[0].tolist():
        raise ProtocolError("next_obs is not given for exactly the rows at which a trajectory breaks off")
    if message.optional_columns[policy].mask not in (0, layouts.action.mask_width):
        raise ProtocolError("the action mask does not fit the action space")
    numbers = [*rows.obs, *rows.next_obs, *rows.action, rows.columns["reward"], rows.columns["logp"]]
    if any(np.count_nonzero(np.isfinite(array)) < array.size for array in numbers if array.dtype.kind == "f"):
        raise ProtocolError("a row holds NaN or infinity")
    for leaf, values in zip(layouts.action.leaves, rows.action, strict=True):
        if leaf.forbids(values):
            raise ProtocolError(f"{leaf.name} is outside its space")
