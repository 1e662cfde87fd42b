"""Real processes: `rollmq` commands and Redis, and waiting for what they do."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from rollmq.brokers.control.redis_connection import reach
from rollmq.brokers.control.redis_server import binary
from rollmq.workers.supervision.process_tree import TAG, process_tree
from support.forking import program_pid

_HAS_CPP = shutil.which("cmake") and shutil.which("c++") and Path("/usr/include/nlohmann").exists()

needs_cpp = pytest.mark.skipif(
    not (_HAS_CPP or os.environ.get("CI")),
    reason="install cmake, g++ and nlohmann-json3-dev, or set CI=1 to try anyway",
)

needs_tls = pytest.mark.skipif(not shutil.which("redis-server"), reason="the bundled Redis has no TLS")


def until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def free_port():
    """The next one is free too, for a broker. Both lie below those that the kernel gives to outgoing connections."""
    while True:
        port = 10_000 + 2 * secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port


def started(word):
    """The test's live processes whose command ends in `word`, or whose program does."""
    found = []
    for process in process_tree(os.environ[TAG]):
        with contextlib.suppress(psutil.Error):
            if (command := process.cmdline()) and (command[-1] == word or command[0].endswith(word)):
                found.append(process)
    return found


@contextlib.contextmanager
def suspended(word):
    process = psutil.Process(program_pid(until(lambda: started(word))[0].pid))
    process.suspend()
    try:
        until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


class Command:
    """A running `rollmq` command."""

    def __init__(self, arguments, folder, python=None, on=(), **options):
        self.files = [folder / f"{secrets.token_hex(4)}.{name}" for name in ("out", "err")]
        with self.files[0].open("w") as out, self.files[1].open("w") as err:
            command = [*on, python or sys.executable, "-m", "rollmq", *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=out, stderr=err, start_new_session=True, **options)

    @property
    def pid(self):
        return program_pid(self.process.pid)

    @property
    def out(self):
        return self.files[0].read_text()

    @property
    def err(self):
        return self.files[1].read_text()

    def wait(self, status=0, seconds=180):
        assert self.process.wait(seconds) == status, self.err
        return self

    def summary(self):
        return json.loads(self.wait().out.splitlines()[-1])

    def signal(self, number):
        """To its whole group, as a terminal does."""
        os.killpg(self.pid, number)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


class Redis:
    def __init__(self):
        self.port, self.process = free_port(), None
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self, *options):
        command = [binary(), "--port", str(self.port), "--bind", "127.0.0.1", "--save", "", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        if not options:
            reach(self.url, 20, private=True)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
