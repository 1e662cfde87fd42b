"""Arrow frames that pyarrow would read unchecked."""

import msgspec
import pyarrow as pa
import pytest

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.rows import policy_layouts
from rollmq.schemas.wire import data_messages, messages
from support.paths import FIXTURES


def test_a_frame_that_begins_with_its_rows_is_not_read_as_a_schema():
    stored = msgspec.msgpack.decode((FIXTURES / "wire-1.msgpack").read_bytes())
    read = {type(message).__name__: message for message in map(messages.decode, stored["messages"])}
    layouts, (header, steps, ends) = policy_layouts(read["Report"].spaces, read["RunState"].spec), stored["parcel"]

    def decode(*frames):
        return data_messages.decode_rows(data_messages.decode_header(frames), frames, layouts)

    assert len(decode(header, steps, ends)[0]) == 6
    with pytest.raises(ProtocolError, match="does not begin with its schema"):
        decode(header, pa.ipc.open_stream(steps).read_next_batch().serialize().to_pybytes(), ends)
