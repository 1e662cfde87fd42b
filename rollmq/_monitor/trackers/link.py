"""The learner's end of a tracker's process. It has no thread, and nothing but `close` ever waits."""

import collections
import contextlib
import logging
import os
import secrets
import tempfile
import time
from urllib.parse import unquote

import msgspec

from rollmq._monitor.trackers import messages
from rollmq._monitor.trackers.destinations import without_secrets
from rollmq._monitor.trackers.messages import End, Point, Reply, Start, Status
from rollmq.workers.supervision.process_tree import describe_exit, kill_process_tree, new_tag, python_command, spawn

log = logging.getLogger("rollmq")

MAX_QUEUED = 30_000
MAX_WARNINGS = 20
STALL_SECONDS = 60
_TITLES = {"wandb": "W&B", "mlflow": "MLflow"}


class Link:
    def __init__(self, start: Start) -> None:
        self.title = _TITLES[start.tracker]
        self._password = start.destination.partition("://")[2].rpartition("@")[0].partition(":")[2]
        self._queued = collections.deque([msgspec.json.encode(start) + b"\n"])
        self._unconfirmed: collections.deque[int] = collections.deque()  # the steps of points that are on their way
        self._lost: tuple[int, int] | None = None  # the lowest and the highest steps of those that never arrived
        self._warnings: set[str] = set()
        self._running, self._ended = True, False
        self._silent_since = time.monotonic()  # while some are on their way
        # A file takes the process's output even when the learner is busy or dead, which a pipe would not.
        self._output, self._read = tempfile.TemporaryFile("a+b"), 0  # noqa: SIM115
        self._tag = new_tag(f"tracker-{secrets.token_hex(8)}")
        command = python_command("rollmq._monitor.trackers.process")
        self._process = spawn(command, self._tag, stdout=self._output, stderr=self._output)
        assert self._process.stdin
        self._input = self._process.stdin
        os.set_blocking(self._input.fileno(), False)

    def send(self, point: Point) -> None:
        if not self._running:
            self._lose(point.steps)
            return
        if not self._unconfirmed:
            self._silent_since = time.monotonic()
        if len(self._queued) < MAX_QUEUED:
            self._unconfirmed.append(point.steps)
            self._queued.append(msgspec.json.encode(point) + b"\n")
        else:
            self._warn("It does not keep up, so it gets no further metrics until it does")
            self._lose(point.steps)
        if self.exchange() and time.monotonic() - self._silent_since > STALL_SECONDS:
            self._warn(f"It has taken no metrics for {STALL_SECONDS} s. The training goes on, and they wait for it")

    def end(self, status: Status) -> None:
        self._queued.append(msgspec.json.encode(End(status)) + b"\n")

    def exchange(self) -> bool:
        """Writes what the pipe takes, and reads what has come. Returns whether the process is still at work."""
        if not self._running:
            return False
        status = self._process.poll()
        while self._queued and status is None:
            line, written = self._queued.popleft(), 0  # first, so that no interrupt has it written twice
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                written = os.write(self._input.fileno(), line)
            if written < len(line):
                self._queued.appendleft(line[written:])
                break
        unread = os.fstat(self._output.fileno()).st_size - self._read
        for line in os.pread(self._output.fileno(), unread, self._read).split(b"\n")[:-1]:
            self._read += len(line) + 1
            self._receive(line)
        self._running = status is None and not self._ended
        if status is not None and not self._ended:
            log.warning("%s gets nothing more of this run: its process %s", self.title, describe_exit(status))
        return self._running

    def _receive(self, line: bytes) -> None:
        try:
            reply = msgspec.json.decode(line, type=Reply)
        except (msgspec.DecodeError, UnicodeError):  # the library's own words, which are limited to warnings
            reply = Reply(warning=line.decode(errors="replace").removeprefix("wandb: ").strip())
        if reply.taken or reply.refused:
            self._silent_since = time.monotonic()
        for _ in range(reply.taken):
            self._unconfirmed.popleft()
        for _ in range(reply.refused):
            self._lose(self._unconfirmed.popleft())
        if reply.notice:
            log.info("%s", self._safe(reply.notice))
        if reply.warning:
            self._warn(reply.warning)
        self._ended |= reply.ended

    def _warn(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.add(text)
            log.warning("%s: %.500s", self.title, self._safe(text))

    def _safe(self, text: str) -> str:
        text = without_secrets(text)
        for password in (self._password, unquote(self._password)) if self._password else ():
            text = text.replace(password, "***")
        return text

    def _lose(self, steps: int) -> None:
        lowest, highest = self._lost or (steps, steps)
        self._lost = min(lowest, steps), max(highest, steps)

    def close(self) -> None:
        kill_process_tree(self._tag, [self._process.pid] if self._process.poll() is None else [])
        self._process.wait()
        self._input.close()
        self._output.close()
        if self._running:
            log.warning(
                "%s did not finish within %d s, so it may lack the newest metrics and the run's status",
                self.title,
                messages.END_SECONDS,
            )
        for steps in self._unconfirmed:
            self._lose(steps)
        if self._lost:
            log.warning(
                "%s lacks metrics from between steps %s and %s. The run's metrics.jsonl has them all",
                self.title,
                *(f"{steps:,}" for steps in self._lost),
            )
