"""Keeps one machine's processes alive: restarts the dead, ends the hung, and speaks for the busy."""

import contextlib
import json
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec
import psutil

from rollmq.brokers.connection import RedisDown
from rollmq.brokers.control import FleetEnd
from rollmq.brokers.server import private_server
from rollmq.schemas.clock import Watch
from rollmq.schemas.errors import EnvError, Error
from rollmq.schemas.messages import Busy, Death
from rollmq.workers import pulse
from rollmq.workers.launch import DONE, FATAL, Launch, revive
from rollmq.workers.pools import crashed_slot
from rollmq.workers.processes import ending, feed, kill_family, new_tag, python, read_words, spawn

log = logging.getLogger("rollmq")

POLL_SECONDS = 0.05
CLOSE_SECONDS = 10.0  # for each env
MAX_FALSE_STARTS = 5
HEALTHY_SECONDS = 3.0  # a process that lived this long is restarted without back-off
MAX_BACKOFF = 5.0


class Child:
    """A process that is started again whenever it dies."""

    def __init__(self, label: str, family: str, command: list[str], stdin: bytes = b"") -> None:
        self.label, self._family, self._command, self._stdin = label, family, command, stdin
        self.process: subprocess.Popen | None = None
        self.due = self.started = 0.0
        self.quick_deaths = self.false_starts = self.deaths = 0

    def start(self, now: float) -> None:
        self.name = f"{socket.gethostname()[:40]}-{secrets.token_hex(4)}"
        self._tag, self.started = f"{self._family}{self.name}/", now
        self._words: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `bury`)
        stdin, options = self._prepare()
        self.process = spawn(self._command, self._tag, **options)
        feed(self.process, stdin)

    def _prepare(self) -> tuple[bytes, dict[str, Any]]:
        return self._stdin, {"stdout": self._words, "stderr": self._words}

    def bury(self) -> str:
        """Ends the process and all that it started. Returns its last words."""
        assert self.process
        kill_family(self._tag, [self.process.pid])
        self.process.wait()
        self.process = None
        return read_words(self._words)


class WorkerChild(Child):
    def __init__(self, family: str, launch: Launch) -> None:
        super().__init__("gateway" if launch.doors else "worker", family, python("rollmq.workers"))
        self.launch, self.local = launch, bool(launch.parent)  # a local run's learner tells of deaths itself

    def _prepare(self) -> tuple[bytes, dict[str, Any]]:
        self._shared = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `bury`)
        self._shared.truncate(pulse.BYTES)
        self.pulse = pulse.Pulse(self._shared.fileno())
        self.pulse.leave()
        self.reading, self.since, self.vouched = self.pulse.read(), self.started, self.started
        fds = self._shared.fileno(), self._words.fileno()
        launch = msgspec.structs.replace(
            self.launch, restarts=self.deaths, name=self.name, pulse_fd=fds[0], words_fd=fds[1]
        )
        doors = [fd for fd in (launch.doors.fds if launch.doors else ()) if fd >= 0]
        return msgspec.msgpack.encode(launch), {"pass_fds": (*fds, *doors)}

    def unchanged_for(self, now: float) -> float:
        if (reading := self.pulse.read()) != self.reading:
            self.reading, self.since = reading, now
        return now - self.since

    def bury(self) -> str:
        self._shared.close()
        return super().bury()


class Supervisor:
    def __init__(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._heartbeat = heartbeat
        self.error: Error | None = None  # set when it gives up
        self.family = new_tag(secrets.token_hex(8))
        self._children: list[Child] = []
        self._control: FleetEnd | None = None
        self._deaths: list[Death] = []
        self._watch = Watch(time.monotonic())
        self._closing = threading.Event()
        # A Unix socket's path has about 100 bytes at most.
        self._folder = tempfile.mkdtemp(prefix="rollmq-", dir="/tmp" if len(tempfile.gettempdir()) > 60 else None)
        self._reaper = spawn(python("rollmq.workers.reaper", str(os.getpid()), self.family, self._folder), "")
        self._thread = threading.Thread(target=self._run, name="rollmq-supervisor", daemon=True)
        self._thread.start()

    def add_redis(self) -> str:
        server = private_server(Path(self._folder))
        self._children.append(Child("Redis", self.family, server.command, server.config))
        return server.url

    def add_broker(self, url: str, run: str) -> None:
        arguments = json.dumps({"url": url, "run": run}).encode()
        self._children.append(Child("broker", self.family, python("rollmq.brokers"), arguments))

    def add_workers(self, launch: Launch, count: int) -> None:
        self._control = self._control or FleetEnd(launch.redis, launch.run, timeout=1.0)
        if count > 1 and not launch.parent:  # a local run's policies cross no network
            launch = msgspec.structs.replace(launch, shelf=tempfile.mkdtemp(dir=self._folder))
        self._children += [WorkerChild(self.family, launch) for _ in range(count)]

    @property
    def alive(self) -> bool:
        return bool(self._children) and self.error is None

    def _run(self) -> None:
        try:
            while not self._closing.wait(POLL_SECONDS if self._watch.now > 0.5 else 0.005):
                now = self._watch.advance(time.monotonic())
                for child in list(self._children):
                    self._tend(child, now)
                with contextlib.suppress(RedisDown):
                    while self._deaths and self._control and self._control.report(self._deaths[0]):
                        del self._deaths[0]
                del self._deaths[:-100]
                self._heartbeat()
        except Exception as error:
            self.error = error if isinstance(error, Error) else Error(f"The supervisor failed: {error!r}")

    def _tend(self, child: Child, now: float) -> None:
        if child.process is None:
            if now >= child.due:
                child.start(now)
        elif (status := child.process.poll()) is not None:
            self._died(child, now, status, ending(status))
        elif isinstance(child, WorkerChild):
            seconds, (slot, call, _) = child.unchanged_for(now), child.reading
            if slot < 0 or now - child.vouched < 0.3:
                return
            child.vouched = now
            if _stopped(child.process.pid):
                child.since = now  # a frozen worker loses its leases, but its env is not to blame
            elif 0 < child.pulse.timeout <= seconds:
                child.process.send_signal(signal.SIGUSR1)  # makes it write down where it is
                time.sleep(0.1)
                self._died(child, now, None, f"passed the deadline of {child.pulse.timeout:g} s (--step-timeout)")
            elif self._control:
                with contextlib.suppress(RedisDown):
                    self._control.report(Busy(child.name, slot, call, seconds))

    def _died(self, child: Child, now: float, status: int | None, how: str) -> None:
        words, quick = child.bury(), now - child.started < HEALTHY_SECONDS
        joined, child.deaths = not quick, child.deaths + 1
        if isinstance(child, WorkerChild):
            if status == FATAL and words:
                raise revive(words)
            if status == DONE and child.pulse.read().slot < 0:
                self._children.remove(child)
                return
            slot, call, _ = child.pulse.read()
            if status is not None and (culprit := crashed_slot(words)) not in (None, slot):
                slot, call = culprit or 0, "its thread"  # the pulse shows only the oldest call of all threads
            joined = child.pulse.timeout > 0
            # A signal from outside finds a worker in some env by chance.
            outside = status is not None and -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
            if slot >= 0 and not outside:
                self._deaths.append(Death(child.name, slot, f"{how} in {call}", words))
            else:
                self._deaths.append(Death(child.name, None, how, words))
        if not (isinstance(child, WorkerChild) and child.local and joined):
            log.warning("A %s on %s %s; starting another", child.label, socket.gethostname(), how)
        killed = status == -signal.SIGKILL
        child.false_starts = 0 if joined else child.false_starts + (not killed)
        if child.false_starts >= MAX_FALSE_STARTS:
            raise EnvError(f"The {child.label} {how} at its start, {MAX_FALSE_STARTS} times in a row", traceback=words)
        child.quick_deaths = child.quick_deaths + 1 if quick else 0
        child.due = now + min(0.05 * (2**child.quick_deaths - 1), MAX_BACKOFF)

    def close(self) -> None:
        """Workers go first, and get the time to deliver their steps and close their envs."""
        self._closing.set()
        self._thread.join()
        running = [child for child in self._children if child.process]
        workers = [child for child in running if isinstance(child, WorkerChild)]
        try:
            for worker in workers:
                for number in (signal.SIGTERM, signal.SIGCONT):
                    worker.process.send_signal(number)  # type: ignore[union-attr]
                worker.since = time.monotonic()
            while workers := [w for w in workers if w.process and w.process.poll() is None]:
                if all(
                    worker.unchanged_for(time.monotonic()) > CLOSE_SECONDS + worker.launch.drain for worker in workers
                ):
                    log.warning("An env has not closed in %g s, so its worker is killed", CLOSE_SECONDS)
                    break
                time.sleep(0.005)
        finally:
            for child in running:
                child.bury()
            self._children.clear()
            if self._control:
                self._control.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._reaper.kill()
            feed(self._reaper, b"")
            self._reaper.wait()


def _stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return True
