"""A parcel on the wire: a header, then two Arrow IPC streams for each policy. See docs/wire.md."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from rollmq.schemas import messages
from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.heads import mask_width
from rollmq.schemas.messages import BLOCK, Codec, Extras, Parcel, RunSpec
from rollmq.schemas.rows import Layouts, Rows, breaks, from_arrow, nested_to_arrow, no_rows, to_arrow

MAX_PARCEL_BYTES = 64 << 20

Frames = Sequence[bytes | memoryview]


def codec_for(spec: RunSpec, layouts: Sequence[Layouts]) -> Codec:
    """A stack repeats the frames of the row before it, so LZ4 sends each once, and for less than a copy costs."""
    if spec.compress != "auto":
        return spec.compress
    leaves = [leaf for one in layouts for leaf in one.obs.leaves]
    return "lz4" if any(leaf.dtype == np.uint8 and leaf.size >= 1024 for leaf in leaves) else "none"


def encode(parcel: Parcel, rows: Sequence[Rows], layouts: Sequence[Layouts]) -> Frames:
    records = [record for pair in zip(rows, layouts, strict=True) for record in _records(*pair)]
    frames = list(map(_write, records))
    if parcel.codec != "none":
        parcel = replace(parcel, sizes=tuple(map(len, frames)))
        frames = [memoryview(pa.compress(frame, parcel.codec)) for frame in frames]
    return [messages.encode(parcel), *frames]


def decode_header(frames: Frames) -> Parcel:
    if (size := sum(map(len, frames))) > MAX_PARCEL_BYTES:
        raise ProtocolError(f"oversized parcel: {size:,} bytes, and the limit is {MAX_PARCEL_BYTES:,}")
    if not isinstance(parcel := messages.decode(frames[0]), Parcel):
        raise ProtocolError("malformed parcel: its first frame is another kind of message")
    return parcel


def decode_rows(parcel: Parcel, frames: Frames, layouts: Sequence[Layouts]) -> list[Rows]:
    """The rows of each policy, checked against the header."""
    if {len(parcel.extras), (len(frames) - 1) / 2, *(len(f.rows) for f in parcel.fragments)} != {len(layouts)}:
        raise ProtocolError("malformed parcel: it needs a row count and two Arrow frames for each policy")
    if parcel.codec != "none":
        frames = _inflate(parcel, frames)
    result = []
    for index, (extras, policy) in enumerate(zip(parcel.extras, layouts, strict=True)):
        schemas = _schemas(policy, extras)
        try:
            steps, ends = map(_read, frames[1 + 2 * index :], schemas)
            *plain, obs, action = map(from_arrow, steps.columns)
            (next_at,), next_obs = map(from_arrow, ends.columns)
        except (pa.ArrowException, OSError, EOFError, ValueError, struct.error) as error:
            raise ProtocolError(f"malformed Arrow frame: {error}") from None
        columns = {name: column for name, (column,) in zip(schemas[0][0].names, plain, strict=False)}
        result.append(Rows(columns, obs, action, next_at, next_obs))
        _check(result[-1], policy, parcel, index)
    return result


def _inflate(parcel: Parcel, frames: Frames) -> Frames:
    if sum(parcel.sizes) > MAX_PARCEL_BYTES:
        raise ProtocolError(f"oversized parcel: it inflates to {sum(parcel.sizes):,} bytes")
    try:
        # A stream yields no more than the declared size, and no byte that the frame does not hold.
        streams = [pa.CompressedInputStream(pa.BufferReader(frame), parcel.codec) for frame in frames[1:]]
        inflated = [stream.read_buffer(size) for stream, size in zip(streams, parcel.sizes, strict=True)]
        return [frames[0], *(memoryview(buffer) for buffer in inflated)]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ProtocolError(f"malformed compressed frame: {error}") from None


def _records(rows: Rows, layouts: Layouts) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    steps = [
        *map(to_arrow, rows.columns.values()),
        nested_to_arrow(layouts.obs.space, iter(rows.obs)),
        nested_to_arrow(layouts.action.space, iter(rows.action)),
    ]
    ends = [to_arrow(rows.next_at), nested_to_arrow(layouts.obs.space, iter(rows.next_obs))]
    return (
        pa.RecordBatch.from_arrays(steps, [*rows.columns, "obs", "action"]),
        pa.RecordBatch.from_arrays(ends, ["row", "next_obs"]),
    )


@lru_cache(maxsize=64)
def _schemas(layouts: Layouts, extras: Extras) -> list[tuple[pa.Schema, bytes]]:
    """Each with the bytes that this pyarrow writes for it, which are quicker to compare than to parse."""
    records = _records(no_rows(layouts, extras.mask, extras.state), layouts)
    return [(record.schema, record.schema.serialize().to_pybytes()) for record in records]


def _write(record: pa.RecordBatch) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, record.schema) as writer:
        writer.write_batch(record)
    return memoryview(sink.getvalue())


def _read(frame: bytes | memoryview, expected: tuple[pa.Schema, bytes]) -> pa.RecordBatch:
    source, (schema, usual) = pa.BufferReader(frame), expected
    if bytes(frame[: len(usual)]) == usual:
        source.seek(len(usual))
    elif not (found := pa.ipc.read_schema(pa.ipc.read_message(source))).equals(schema):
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


def _check(rows: Rows, layouts: Layouts, parcel: Parcel, policy: int) -> None:
    counts = [fragment.rows[policy] for fragment in parcel.fragments]
    if sum(counts) != len(rows):
        raise ProtocolError(f"a parcel names {sum(counts)} rows and carries {len(rows)}")
    spans = np.array(
        [(f.slot, f.slot + (BLOCK if f.outside else len(f.end.episodes))) for f in parcel.fragments]
    ).reshape(-1, 2)
    first, stop = np.repeat(spans, counts, axis=0).T
    if ((rows.columns["slot"] < first) | (rows.columns["slot"] >= stop)).any():
        raise ProtocolError("a row's slot is not its fragment's")
    if not np.array_equal(rows.next_at, np.flatnonzero(breaks(rows.columns))):
        raise ProtocolError("next_obs is not given for exactly the rows at which a trajectory breaks off")
    if parcel.extras[policy].mask not in (0, mask_width(layouts.action)):
        raise ProtocolError("the action mask does not fit the action space")
    numbers = [*rows.obs, *rows.next_obs, *rows.action, rows.columns["reward"], rows.columns["logp"]]
    if not all(np.isfinite(array).all() for array in numbers if array.dtype.kind == "f"):
        raise ProtocolError("a row holds NaN or infinity")
    for leaf, values in zip(layouts.action.leaves, rows.action, strict=True):
        if leaf.kind != "box" and leaf.outside(values):
            raise ProtocolError(f"{leaf.name} is outside its space")
