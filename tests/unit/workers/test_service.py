"""A worker's main loop."""

from unittest.mock import Mock

from rollmq.workers.service import Service, Wake


def test_a_signal_does_not_end_a_drain_that_has_begun_without_one():
    """A worker whose learner is killed may notice that before it gets the signal."""
    service = Mock(**{"_worker.session.drain.side_effect": [False, False, True], "_listen.side_effect": [Wake, None]})
    Service._drain(service)
    assert service._send.call_count == 2
