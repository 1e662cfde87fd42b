"""Fixtures for all tests. Pytest's main process loads this file too, so it imports nothing slow."""

import gc
import importlib
import multiprocessing.resource_tracker
import os
import secrets
import sys
import textwrap
from pathlib import Path

import pytest

from rollmq.workers.supervision.process_tree import TAG
from support.leaks import check_all_end, tagged
from support.network.hosts import Hosts
from support.paths import ROOT

pytest.register_assert_rewrite("support.output", "support.processes", "support.storms")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before ONNX Runtime is imported, or it reports to Microsoft
# No test, and no page of the docs, may reach the hosts of W&B or MLflow.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make much and free little, so the garbage collector need not walk it, then or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Slow tests come first and unit tests last, so that pytest's workers end together."""
    items.sort(key=lambda item: (not item.get_closest_marker("slow"), item.path.is_relative_to(ROOT / "tests/unit")))


@pytest.fixture(autouse=True, scope="session")
def resource_tracker():
    """With `spawn`, it lasts as long as pytest, so no test may be the one that starts it."""
    if multiprocessing.get_start_method() == "spawn":
        multiprocessing.resource_tracker.ensure_running()


@pytest.fixture(autouse=True, scope="session")
def one_torch_thread():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def tag(monkeypatch, tmp_path):
    """Runs each test in a folder of its own, and fails it if a process that it started lives on."""
    tag = f"test-{secrets.token_hex(8)}/"
    monkeypatch.setenv(TAG, tag)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("XDG_STATE_HOME", f"{tmp_path}-state")  # for crash files, and the key that signs them
    monkeypatch.chdir(tmp_path)
    yield tag
    check_all_end(lambda: tagged(tag))


@pytest.fixture
def hosts(tag):
    with Hosts() as network:
        yield network


@pytest.fixture
def keys(tag):
    """The folder `keys`, as `rollmq keygen` fills it."""
    from rollmq._cli.commands.keygen import keygen

    keygen(Path("keys"), [], [])
    keygen(Path("keys"), ["spare"], [])
    return Path("keys").absolute()


@pytest.fixture
def write(tag, tmp_path, monkeypatch):
    """`write("env.py", text)` saves a user's file. What is imported from such files is forgotten after the test."""

    def save(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(textwrap.dedent(text).encode())
        importlib.invalidate_caches()
        return name

    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)
    yield save
    for name in sys.modules.keys() - before:
        if str(tmp_path) in (getattr(sys.modules[name], "__file__", None) or ""):
            del sys.modules[name]
