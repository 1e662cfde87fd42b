"""`rollmq keygen`."""

from pathlib import Path

import pytest

import rollmq
from rollmq._cli.commands.keygen import keygen
from rollmq.brokers.security import credentials
from support.keys import secrets_in


def test_keygen_keeps_its_files_closed_and_overwrites_none(keys):
    before = {file.name: file.read_bytes() for file in keys.iterdir()}
    assert {file.stat().st_mode & 0o777 for file in (keys, *keys.iterdir())} == {0o700, 0o600}
    assert not [secret for secret in secrets_in(keys) if secret.encode() in before["redis.conf"]]
    for add, revoke, message in (
        ([], [], "already holds keys"),
        (["spare"], [], "already called"),
        (["../x"], [], "cannot name"),
        (["default"], [], "cannot name"),
        (["new"], ["nobody"], "No worker's key"),
    ):
        with pytest.raises(rollmq.UsageError, match=message):
            keygen(keys, add, revoke)
    with pytest.raises(rollmq.UsageError, match="holds no keys"):
        keygen(Path("kyes"), ["new"], [])
    assert before == {file.name: file.read_bytes() for file in keys.iterdir()}
    keygen(keys, ["new"], ["spare"])
    assert sorted(credentials.read(keys, "broker").workers) == ["new", "worker"]
    users = [line.split()[1] for line in (keys / "redis.conf").read_text().splitlines() if line.startswith("user")]
    assert users == ["default", "broker", "learner", "worker", "new"]


def test_a_leftover_draft_does_not_open_a_key_to_others():
    Path("keys").mkdir()
    Path("keys/.worker.key.partial").touch(0o644)
    keygen(Path("keys"), [], [])
    assert Path("keys/worker.key").stat().st_mode & 0o777 == 0o600
