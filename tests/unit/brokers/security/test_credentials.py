"""Reading key files."""

from pathlib import Path

import pytest

import rollmq
from rollmq.brokers.security import credentials
from support.paths import FIXTURES


def test_key_files_read_as_people_copy_them(keys):
    text, file = (keys / "worker.key").read_text(), Path("copy.key")
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert credentials.read(file, "worker") == credentials.read(keys, "worker")
    with pytest.raises(rollmq.UsageError, match="holds a worker's keys, and this needs a learner's"):
        credentials.read(file, "learner")
    for spoilt in (text[:-9], text.replace('"secret": "', '"secret": "x'), "[]"):
        file.write_text(spoilt)
        with pytest.raises(rollmq.UsageError, match=r"^copy.key is not a key file"):
            credentials.read(file, "worker")
    assert credentials.read(FIXTURES / "keys-1.json", "worker").name == "worker"
