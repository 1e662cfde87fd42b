"""Values on their way to and from an env."""

import numpy as np
import pytest
from msgspec import msgpack

from rollmq.schemas.errors import ProtocolError, SpaceError
from rollmq.schemas.wire import plain_values


@pytest.mark.parametrize(
    "value",
    [
        np.int64(2),
        np.float32(0.1),
        np.float64(0.1),
        np.True_,
        np.array(3),
        np.zeros((0, 2)),
        (1, [2.5, None], {3: "x"}),
        {
            -(1 << 100),
        },
        np.array([{"a": 1}, None], object),
        np.array(["a", "bc"]),
        np.complex64(1j),
    ],
)
def test_a_value_crosses_to_a_process_with_its_type(value):
    crossed = plain_values.decode(plain_values.encode(value))
    assert type(crossed) is type(value) and repr(crossed) == repr(value)


@pytest.mark.parametrize("value", [len, [object()], np.array([len]), "\ud800"], ids=range(4))
def test_what_is_not_data_is_refused(value):
    with pytest.raises(SpaceError, match="is not plain data"):
        plain_values.encode(value)


@pytest.mark.parametrize(
    ("code", "content"), [(1, ["O", [1], bytes(8)]), (1, ["f4", [9], b""]), (7, {"bit_generator": "seed"}), (99, [])]
)
def test_a_malformed_value_is_a_protocol_error(code, content):
    with pytest.raises(ProtocolError):
        plain_values.decode(msgpack.encode(msgpack.Ext(code, msgpack.encode(content))))
