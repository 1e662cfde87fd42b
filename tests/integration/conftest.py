"""Fixtures that start real processes."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.forking import ForkServer
from support.leaks import check_all_end
from support.paths import ROOT, SUPPORT
from support.processes import Command, Redis


@pytest.fixture(scope="session")
def fork_server():
    with ForkServer() as server:
        yield server


@pytest.fixture(autouse=True)
def interpreter(request, tag, monkeypatch):
    """Python programs are forked, unless the test is marked `fresh_interpreter`. No fork may outlive the test."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if request.node.get_closest_marker("fresh_interpreter") or multiprocessing.get_start_method() == "spawn":
        yield
        return
    server = request.getfixturevalue("fork_server")
    monkeypatch.setenv("PATH", str(server.folder), prepend=os.pathsep)
    monkeypatch.setattr(sys, "executable", str(server.folder / "python"))
    yield
    check_all_end(server.forks)


@pytest.fixture(scope="session")
def cpp_program(tmp_path_factory):
    """The C++ client's test driver and its example in one. Its users share the `xdist_group` "cpp"."""
    build = tmp_path_factory.mktemp("cpp")
    subprocess.run(["cmake", "-S", SUPPORT / "cpp", "-B", build], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "driver"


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
def shell():
    """`shell("bash", "-c", ...)` runs a program beside the examples, as in a clone, and returns what it printed."""
    for folder in ("examples", "clients"):
        Path(folder).symlink_to(ROOT / folder)

    def run(*command):
        with open("output", "w") as output:
            status = subprocess.run(command, stdout=output, stderr=output).returncode
        assert status == 0, f"{command[-1]}\n{Path('output').read_text()}"
        return Path("output").read_text()

    return run
