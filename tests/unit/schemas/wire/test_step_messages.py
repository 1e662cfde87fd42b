"""The messages of a vector env's run."""

import msgspec
import numpy as np
import pytest

from rollmq.schemas.errors import ProtocolError
from rollmq.schemas.wire import plain_values, step_messages
from support.paths import FIXTURES


def stored(name):
    return msgspec.msgpack.decode((FIXTURES / "steps-1.msgpack").read_bytes())[name]


def test_the_stored_samples_of_step_protocol_1_still_read():
    step, restore = step_messages.decode_request(stored("request")).calls
    assert (step.slot, step.token, step.kind) == (0, 7, "autostep")
    assert repr(plain_values.decode(step.argument)) == repr(np.int64(1))

    replay = step_messages.decode_replay(restore.argument)
    assert plain_values.decode(replay.prelude[0].argument) == ("set", "gravity", (3.7,), {})
    assert replay.step == 12 and replay.skips_steps and replay.episodes[0].checksum == 99
    assert plain_values.decode(replay.episodes[0].entries[0].generator) == np.random.PCG64(0).state

    (outcome,) = step_messages.decode_reply(stored("reply")).answers[0].outcomes
    assert outcome.bare and np.frombuffer(outcome.obs, np.float32).tolist() == [0.5, -1]
    assert (outcome.reward, outcome.end) == (1.5, step_messages.TRUNCATED)
    assert plain_values.decode(outcome.info)["cost"].tolist() == [1, 2]


def test_a_message_that_is_cut_short_is_a_protocol_error():
    with pytest.raises(ProtocolError, match="malformed reply"):
        step_messages.decode_reply(stored("reply")[:-3])
