"""A process that a supervisor starts, and starts again whenever it dies."""

import secrets
import socket
import subprocess
import tempfile
from typing import IO, Any

import msgspec

from rollmq.brokers.security.senders import owned_name
from rollmq.workers.memory_gauge import MemoryGauge
from rollmq.workers.supervision import watchdog
from rollmq.workers.supervision.fork_start import Fork
from rollmq.workers.supervision.launch_spec import Launch
from rollmq.workers.supervision.process_tree import (
    kill_process_tree,
    python_command,
    read_crash_report,
    spawn,
    write_stdin,
)


class Child:
    def __init__(self, label: str, tree_tag: str, command: list[str], stdin: bytes = b"") -> None:
        self.label, self._tree_tag, self._command, self._stdin = label, tree_tag, command, stdin
        self.process: subprocess.Popen | None = None
        self.restart_at = self.started = 0.0
        self.quick_deaths = self.failed_starts = self.deaths = 0

    def start(self, now: float, fork: Fork | None = None) -> None:
        self.name = f"{socket.gethostname()[:40]}-{secrets.token_hex(4)}"
        self._tag, self.started = f"{self._tree_tag}{self.name}/", now
        self._crash_report: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `reap`)
        stdin, options = self._prepare()
        process: Any = (
            fork.become(self._tag, options["pass_fds"]) if fork else spawn(self._command, self._tag, **options)
        )
        self.process = process
        write_stdin(process, stdin)

    def _prepare(self) -> tuple[bytes, dict[str, Any]]:
        return self._stdin, {"stdout": self._crash_report, "stderr": self._crash_report}

    def reap(self) -> str:
        """Ends the process and all that it started. Returns its crash report."""
        assert self.process
        kill_process_tree(self._tag, [self.process.pid])
        self.process.wait()
        self.process = None
        return read_crash_report(self._crash_report)


class WorkerChild(Child):
    def __init__(self, tree_tag: str, launch: Launch) -> None:
        super().__init__("gateway" if launch.gateway_ports else "worker", tree_tag, python_command("rollmq.workers"))
        self.launch, self.local = launch, bool(launch.parent)  # a local run's learner tells of deaths itself

    def start(self, now: float, fork: Fork | None = None) -> None:
        super().start(now, fork)
        assert self.process
        # A dead process has no memory to measure, and one that grows quickly dies between two of its own reports.
        self.memory = MemoryGauge(self.process.pid, with_subprocesses=False)

    def _prepare(self) -> tuple[bytes, dict[str, Any]]:
        self.name = owned_name(self.launch.redis, self.name)
        self._shared = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `reap`)
        self._shared.truncate(watchdog.BYTES)
        self.watchdog = watchdog.Watchdog(self._shared.fileno())
        self.watchdog.leave()
        self.call, self.since, self.reported_at = self.watchdog.read(), self.started, self.started
        fds = self._shared.fileno(), self._crash_report.fileno()
        launch = msgspec.structs.replace(
            self.launch, restarts=self.deaths, name=self.name, watchdog_fd=fds[0], crash_report_fd=fds[1]
        )
        gateway_ports = [fd for fd in (launch.gateway_ports.fds if launch.gateway_ports else ()) if fd >= 0]
        options = {"pass_fds": fds, "pass_sockets": gateway_ports, "runs_envs": not gateway_ports}
        return msgspec.msgpack.encode(launch), options

    def unchanged_for(self, now: float) -> float:
        if (call := self.watchdog.read()) != self.call:
            self.call, self.since = call, now
        return now - self.since

    def reap(self) -> str:
        self._shared.close()
        return super().reap()
