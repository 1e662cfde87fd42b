"""Settings that a learner of several ranks refuses."""

import pytest

import rollmq


@pytest.mark.parametrize(
    ("settings", "local", "message"),
    [
        ({"out": None}, 2, "Name it with --out"),
        ({"stream": True}, 2, "none of --stream"),
        ({"envs": 3}, 2, "cannot be shared evenly"),
        ({}, 1, "add --insecure"),
    ],
)
def test_what_ranks_cannot_do_is_refused(settings, local, message, monkeypatch):
    for name, value in {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_WORLD_SIZE": local}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(rollmq.UsageError, match=message):
        rollmq.train("CartPole-v1", **{"out": "run"} | settings)
