"""Fixtures that start real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.paths import ROOT
from support.processes import Command, Redis


@pytest.fixture
def cli(tag, tmp_path_factory):
    """`cli("train", ...)` starts a command. Those still running at the test's end are stopped."""
    started, folder = [], tmp_path_factory.mktemp("output")

    def start(*arguments, **options):
        started.append(Command(arguments, folder, **options))
        return started[-1]

    yield start
    for command in started:
        command.process.terminate()
    for command in started:
        command.stop()


@pytest.fixture
def idle_redis(tag):
    """An address at which Redis is not running yet."""
    server = Redis()
    yield server
    server.kill()


@pytest.fixture
def redis(idle_redis):
    return idle_redis.start()


@pytest.fixture
def shell(monkeypatch):
    for folder in ("examples", "clients"):
        Path(folder).symlink_to(ROOT / folder)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def run(*command):
        with open("output", "w") as output:
            status = subprocess.run(command, stdout=output, stderr=output).returncode
        assert status == 0, f"{command[-1]}\n{Path('output').read_text()}"
        return Path("output").read_text()

    return run
