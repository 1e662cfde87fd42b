"""In whose name a key may speak."""

import pytest

from rollmq.brokers.security.senders import SHARED, overreach, owned_name
from rollmq.schemas.wire.messages import Broker, Busy, Death, NewTasks
from rollmq.schemas.wire.sweep_messages import Offer


@pytest.mark.parametrize(
    ("message", "allowed"),
    [
        (Busy("lab@host", 0, "step", 1.0), "lab"),
        (Death("lab@2@host", None, "died"), "lab@2"),
        (Offer("lab2@ab", 1), "lab2"),
        (Death("broker@host", None, "died"), None),
        (Death("host", None, "died"), None),
        (Broker("front", "back"), "broker"),
        (NewTasks("lab@request", ()), None),
    ],
)
def test_one_key_at_most_may_send_a_message(message, allowed):
    senders = [one for one in (SHARED, "lab", "lab2", "lab@2", "broker") if not overreach(one, message)]
    assert senders == [SHARED, *filter(None, [allowed])]


def test_a_name_has_the_user_of_the_login_and_no_password():
    assert (
        owned_name("rediss://lab:secret@hub:1#ab", "w") == owned_name("redis+cluster://lab:s@a:1,b:2", "w") == "lab@w"
    )
    for url in ("redis://hub:1", "redis://:secret@hub:1", "redis://secret@hub:1", "unix:///a:b@c/redis.sock"):
        assert owned_name(url, "w") == "w"
