"""Starts Python programs by forking them from a server that has already imported torch and rollmq.

A fresh interpreter needs up to three seconds for that, and the integration tests start hundreds. In its place runs
launcher.py, which has server.py fork the program with its own arguments, environment, folder and open files. It passes
on signals and ends as the program does, and the program is killed if the launcher is.

Two things differ from a fresh interpreter: the program has torch in memory, and its pid and its parent are not the
launcher's. Tests that depend on either are marked `fresh_interpreter`, or name FRESH_PYTHON.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from rollmq.workers.supervision.process_tree import TAG, process_tree

FRESH_PYTHON = sys.executable  # before a test puts a launcher there
HERE = Path(__file__).parent
PROGRAMS = ("python", "rollmq", "torchrun")
# A fork has none of the threads that libraries start when they are imported, and would wait for them at its exit.
NO_THREADS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}


class ForkServer(contextlib.ExitStack):
    """`folder` has a launcher for each of PROGRAMS."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="forking-")))
        for name in PROGRAMS:
            (self.folder / name).write_text(f"#!{FRESH_PYTHON} -IS\n{(HERE / 'launcher.py').read_text()}")
            (self.folder / name).chmod(0o755)
        self._tag = f"forked-{secrets.token_hex(8)}/"
        environment = os.environ | NO_THREADS | {TAG: self._tag}
        command = [FRESH_PYTHON, "-P", HERE / "server.py", self.folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = self.enter_context(subprocess.Popen(command, env=environment, **pipes))
        assert self._process.stdout.readline() == b"ready\n"

    def forks(self):
        """The programs that are running, and their own forks. The kernel shows the server's environment for them."""
        return [process for process in process_tree(self._tag) if process.pid != self._process.pid]


def program_pid(pid):
    """If `pid` is a launcher's, that of its program. Otherwise `pid` itself."""
    kind, _, number = psutil.Process(pid).name().partition(":")
    return int(number) if kind == "forked" else pid
