"""Fixtures for all tests."""

import os
import secrets
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("support")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before ONNX Runtime is imported, which would report to Microsoft

from rollmq._cli.commands.keygen import keygen  # noqa: E402
from rollmq.workers.supervision.process_tree import TAG, kill_process_tree, process_tree  # noqa: E402
from support.network.hosts import Hosts  # noqa: E402
from support.paths import ROOT  # noqa: E402
from support.processes import until  # noqa: E402

torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """Slow tests come first and unit tests last, so that pytest's workers end together."""
    items.sort(key=lambda item: (not item.get_closest_marker("slow"), item.path.is_relative_to(ROOT / "tests/unit")))


@pytest.fixture(autouse=True)
def tag(monkeypatch, tmp_path):
    """Runs each test in a folder of its own, and fails it if a process that it started lives on."""
    tag = f"test-{secrets.token_hex(8)}/"
    monkeypatch.setenv(TAG, tag)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)
    yield tag
    try:
        until(lambda: not process_tree(tag), 15, "the test's processes to end")
    finally:
        kill_process_tree(tag)


@pytest.fixture
def hosts(tag):
    with Hosts() as network:
        yield network


@pytest.fixture
def keys(tag):
    """The folder `keys`, as `rollmq keygen` fills it."""
    keygen(Path("keys"), [], [])
    keygen(Path("keys"), ["spare"], [])
    return Path("keys").absolute()
