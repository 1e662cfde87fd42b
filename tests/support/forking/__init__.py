"""Starts Python programs by forking them from a server that has already imported what they need.

A fresh interpreter takes up to three seconds for that, and the integration tests start hundreds. In its place runs
launcher.py, which has server.py fork the program with the launcher's arguments, environment, folder and open files. It
passes on signals and ends as the program does, and the program is killed if the launcher is.

Workers, brokers and reapers come from a slim server, without torch. All other programs have torch in memory from the
start, and every program has another pid than its launcher. Tests to which that matters are marked `fresh_interpreter`,
or name FRESH_PYTHON.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from rollmq.workers.supervision.process_tree import TAG
from support.leaks import tagged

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
        process = self.enter_context(subprocess.Popen(command, env=environment, **pipes))
        self._servers = {int(process.stdout.readline()) for _ in ("slim", "full")}

    def forks(self):
        """The pids of the programs and of their own forks, for which the kernel shows the server's environment."""
        return set(tagged(self._tag)) - self._servers


def program_pid(pid):
    """If `pid` is a launcher's, that of its program. Otherwise `pid` itself."""
    kind, _, number = psutil.Process(pid).name().partition(":")
    return int(number) if kind == "forked" else pid
