"""Which brokers a process with keys will talk to."""

from rollmq.brokers.data.sockets import validation_error
from rollmq.brokers.security import credentials


def test_a_part_with_keys_talks_in_the_clear_only_on_loopback(keys):
    ours = credentials.read(keys, "worker")
    assert validation_error("tcp://127.0.0.1:1", "", ours) == validation_error("tcp://hub:1", "", None) == ""
    assert all("does not encrypt" in validation_error(f"tcp://{host}:1", "", ours) for host in ("hub", "10.0.0.1", "["))
