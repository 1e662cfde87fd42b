"""From the user's ENV to an env."""

import sys

import pytest

import rollmq
from rollmq.workers.envs.factory import resolve
from support.envs.concurrency import Nested
from support.memory_fleet import MemorySampler
from support.paths import ENVS


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("missing.py:make", "no file .*missing.py"),
        (f"{ENVS}:Countr", "Did you mean 'Counter'"),
        (str(ENVS), "Name the function"),
        ("no_such_package:make", "Cannot import no_such_package"),
        ("ale_py:ALE/Pong-v5", r'pip install "\.\[atari\]"'),
    ],
)
def test_an_env_that_cannot_be_found(env, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(rollmq.UsageError, match=message):
        resolve(env, {})


def test_a_factory_is_given_its_slot():
    batch = MemorySampler(Nested, envs=3).collect(9)
    assert batch["obs"]["slot"].tolist() == batch["slot"].tolist() and batch["next_obs"]["types"].all()
