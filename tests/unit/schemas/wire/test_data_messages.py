"""The messages that carry rows: their format, and what is refused."""

import random

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.rows import SCALARS, policy_layouts
from rollmq.schemas.wire import data_messages, messages
from support.envs.single_agent import Echo, counter
from support.memory_fleet import MemorySampler, fingerprint
from support.paths import FIXTURES


@pytest.fixture(scope="module")
def sent():
    sampler, seen = MemorySampler(Echo, envs=2), []
    accept = sampler.fleet.coordinator.accept
    sampler.fleet.coordinator.accept = lambda frames, now: (seen.append(frames), accept(frames, now))
    sampler.collect(12)
    return seen[0], sampler.fleet.coordinator.membership.layouts


def decode(frames, layouts):
    return data_messages.decode_rows(data_messages.decode_header(frames), frames, layouts)


def rewritten(frame, change, **options):
    table, sink = change(pa.ipc.open_stream(frame).read_all()), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue().to_pybytes()


def column(name, values):
    def change(table):
        return table.set_column(table.schema.get_field_index(name), name, pa.array(values, table[name].type))

    return change


def test_any_arrow_library_reads_and_writes_the_frames(sent):
    (header, steps, ends), layouts = sent
    assert pa.ipc.open_stream(steps).read_all()["t"].to_pylist() == [0, 1, 2, 3, 0, 1] * 2
    assert pa.ipc.open_stream(ends).read_all()["row"].to_pylist() == [3, 5, 9, 11]
    assert len(decode([header, rewritten(steps, lambda table: table), ends], layouts)[0]) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.slice(0, 11), "names 12 rows and carries 11"),
        (lambda table: table.drop_columns("logp"), "schema is not the run's"),
        (column("reward", [None] * 12), "nulls"),
        (column("reward", [np.nan] * 12), "NaN"),
        (column("slot", [5] * 12), "slot is not its fragment's"),
        (column("terminated", [True] * 12), "next_obs is not given"),
    ],
)
def test_wrong_rows_are_refused(sent, change, message):
    (header, steps, ends), layouts = sent
    with pytest.raises(ProtocolError, match=message):
        decode([header, rewritten(steps, change), ends], layouts)


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_compression_is_refused_before_anything_is_inflated(sent, codec):
    (header, steps, ends), layouts = sent
    with pytest.raises(ProtocolError, match="compressed"):
        decode([header, rewritten(steps, lambda table: table, compression=codec), ends], layouts)


def test_a_frame_with_a_known_head_is_read_without_arrow_and_is_still_checked(sent, monkeypatch):
    (header, steps, ends), layouts = sent
    decode([header, rewritten(steps, column("reward", [1.0] * 12)), ends], layouts)
    monkeypatch.setattr(pa.ipc, "read_record_batch", None)
    other = rewritten(steps, column("reward", np.arange(12.0)))
    (rows,), table = decode([header, other, ends], layouts), pa.ipc.open_stream(other).read_all()
    assert all(rows.columns[name].tolist() == table[name].to_pylist() for name in SCALARS)
    with pytest.raises(ProtocolError, match="NaN"):
        decode([header, rewritten(steps, column("reward", [np.inf] * 12)), ends], layouts)
    with pytest.raises(ProtocolError, match="malformed Arrow"):
        decode([header, other[:-40], ends], layouts)


def test_wrong_envelopes_are_refused(sent):
    (header, steps, ends), layouts = sent
    for frames, message in [
        ([header, steps], "two Arrow frames"),
        ([header, bytes(data_messages.MAX_DATA_MESSAGE_BYTES), ends], "oversized"),
        ([b"[" * 100_000], "malformed"),
        ([b'{"protocol": 1, "body": {"type": "parcel", "x": ' + b"[" * 100_000], "malformed"),
        ([msgspec.json.encode({"protocol": 2, "body": "whatever"})], "protocol version 2 and this process version 1"),
        ([messages.encode(messages.Broker("a", "b"))], "another kind of message"),
    ]:
        with pytest.raises(ProtocolError, match=message):
            decode(frames, layouts)


def test_damaged_frames_raise_nothing_but_protocol_errors(sent):
    frames, layouts = sent
    rng, refused = random.Random(0), 0
    for _ in range(4000):
        damaged = [bytearray(frame) for frame in frames]
        frame = rng.choice(damaged)
        if rng.random() < 0.1:
            del frame[rng.randrange(len(frame)) :]
        for _ in range(rng.randint(1, 3) if frame else 0):
            frame[rng.randrange(len(frame))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        try:
            decode(list(map(bytes, damaged)), layouts)
        except ProtocolError:
            refused += 1
    assert refused > 2000


def test_the_stored_samples_of_protocol_1_still_read():
    stored = msgspec.msgpack.decode((FIXTURES / "wire-1.msgpack").read_bytes())
    read = {type(message).__name__: message for message in map(messages.decode, stored["messages"])}
    assert sorted(read) == ["Assignment", "Broker", "Busy", "Death", "NewTasks", "Report", "RunState"]
    assert read["RunState"].orders[0].tasks == ({"goal": 1},) and read["Assignment"].leases[0].position.step == 6
    (rows,) = decode(stored["parcel"], policy_layouts(read["Report"].spaces, read["RunState"].spec))
    assert rows.columns["t"].tolist() == [0, 1, 2, 3, 0, 1] and rows.next_at.tolist() == [3, 5]


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_compression_changes_no_row_and_inflates_to_no_more_than_is_declared(codec):
    sampler, seen = MemorySampler(Echo, envs=2, compress=codec), []
    accept, layouts = sampler.fleet.coordinator.accept, lambda: sampler.fleet.coordinator.membership.layouts
    sampler.fleet.coordinator.accept = lambda frames, now: (seen.append(frames), accept(frames, now))
    assert fingerprint(sampler.collect(200)) == fingerprint(MemorySampler(Echo, envs=2).collect(200))
    message, (_, steps, ends) = data_messages.decode_header(seen[0]), seen[0]
    assert len(steps) < message.sizes[0] * 0.8
    bomb = pa.compress(bytes(80 << 20), codec, asbytes=True)
    for sizes, frame, words in (
        ((80 << 20, 0), bomb, "inflates to"),
        (message.sizes, bomb, "malformed"),
        (message.sizes, steps[:-40], "malformed"),
        (message.sizes[:1], steps, "malformed"),
    ):
        with pytest.raises(ProtocolError, match=words):
            decode([messages.encode(msgspec.structs.replace(message, sizes=sizes)), frame, ends], layouts())


def test_each_frame_of_a_stack_crosses_the_wire_once():
    def noise(self):
        return np.stack(
            [
                np.random.default_rng([self.t + n, id(self)]).integers(256, size=(84, 84), dtype=np.uint8)
                for n in range(4)
            ]
        )

    sampler, sizes = (
        MemorySampler(counter(noise, None, spaces.Box(0, 255, (4, 84, 84), np.uint8), length=1000), envs=2),
        [],
    )
    accept = sampler.fleet.coordinator.accept
    sampler.fleet.coordinator.accept = lambda frames, now: (sizes.extend(map(len, frames)), accept(frames, now))
    assert sampler.collect(200)["obs"].shape == (200, 4, 84, 84)
    assert 1 < sum(sizes) / 200 / 84**2 < 1.2  # each fragment begins and ends with a whole stack
