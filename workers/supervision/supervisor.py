"""Keeps one machine's processes alive: restarts the dead, ends the hung, and reports the busy ones."""

import contextlib
import json
import logging
import math
import os
import secrets
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from rollmq.brokers import system
from rollmq.brokers.control.redis_connection import RedisDown
from rollmq.brokers.control.redis_messaging import FleetControl
from rollmq.brokers.control.redis_server import private_server
from rollmq.schemas.errors import EnvError, Error
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.wire.messages import LOADING, Busy, Death
from rollmq.schemas.wire.run_spec import evaluation_run
from rollmq.workers.envs.pools import crashed_slot
from rollmq.workers.journal import take_journals
from rollmq.workers.supervision.child_process import Child, WorkerChild
from rollmq.workers.supervision.fork_start import fork_workers
from rollmq.workers.supervision.launch_spec import DONE, FATAL, RELOAD, Launch, error_from_crash_report
from rollmq.workers.supervision.process_tree import (
    describe_exit,
    new_tag,
    python_command,
    spawn,
    write_stdin,
)

log = logging.getLogger("rollmq")

POLL_SECONDS = 0.05
CLOSE_SECONDS = 10.0  # for each env
MAX_FAILED_STARTS = 5
HEALTHY_SECONDS = 3.0  # a process that lived this long is restarted without back-off
MAX_BACKOFF = 5.0


class Supervisor:
    def __init__(self, heartbeat: Callable[[], None] = lambda: None) -> None:
        self._heartbeat = heartbeat
        self.error: Error | None = None  # set when it gives up
        self.tree_tag = new_tag(secrets.token_hex(8))
        self._children: list[Child] = []
        self._controls: dict[str, FleetControl] = {}  # by run
        self._deaths: list[tuple[str, Death]] = []  # with their runs
        self._clock = PausableClock(time.monotonic())
        self._closing = threading.Event()
        self._folder = system.private_folder()
        self._reaper = spawn(
            python_command("rollmq.workers.supervision.reaper", str(os.getpid()), self.tree_tag, self._folder), ""
        )
        self._thread = threading.Thread(target=self._run, name="rollmq-supervisor", daemon=True)
        self._thread.start()

    def add_redis(self) -> str:
        server = private_server(Path(self._folder))
        self._children.append(Child("Redis", self.tree_tag, server.command, server.config))
        return server.url

    @property
    def private_address(self) -> str:
        """For a ZeroMQ socket that no other user can reach. Empty on Windows, where ZeroMQ has no such socket."""
        return "" if system.WINDOWS else f"ipc://{self._folder}/steps"

    def add_broker(self, url: str, run: str, relay: bool = False) -> None:
        arguments = json.dumps({"url": url, "run": run, "relay_port": 0 if relay else None}).encode()
        self._children.append(Child("broker", self.tree_tag, python_command("rollmq.brokers"), arguments))

    def add_workers(self, launch: Launch, count: int) -> None:
        if launch.run not in self._controls:
            self._controls[launch.run] = FleetControl(launch.redis, launch.run, timeout=1.0)
        if count > 1 and not launch.parent:  # a local run's policies cross no network
            launch = msgspec.structs.replace(launch, policy_cache=tempfile.mkdtemp(dir=self._folder))
        for _ in range(count):
            pair = launch.pair or secrets.token_hex(8)
            own = {"pair": pair, "journal_prefix": str(Path(self._folder, f"journal-{secrets.token_hex(4)}-"))}
            self._children.append(WorkerChild(self.tree_tag, msgspec.structs.replace(launch, **own)))

    def _add_evaluators(self) -> None:
        """An evaluation's envs get a process of their own, so that they cannot disturb those of the training."""
        workers = [child for child in self._children if isinstance(child, WorkerChild)]
        served = {child.launch.pair for child in workers if child.launch.evaluates}
        for child in workers:
            if child.process and child.watchdog.evaluates and child.launch.pair not in served:
                changes = {"run": evaluation_run(child.launch.run), "policy_cache": "", "low_priority": False}
                self.add_workers(msgspec.structs.replace(child.launch, evaluates=True, **changes), 1)

    @property
    def alive(self) -> bool:
        return bool(self._children) and self.error is None

    def _run(self) -> None:
        try:
            while not self._closing.wait(POLL_SECONDS if self._clock.now > 0.5 else 0.005):
                children = list(self._children)
                self._start_first_workers(children)
                now = self._clock.advance(time.monotonic())
                for child in children if not self._closing.is_set() else ():
                    self._check(child, now)
                self._add_evaluators()
                self._report_deaths()
                self._heartbeat()
        except Exception as error:
            self.error = error if isinstance(error, Error) else Error(f"The supervisor failed: {error!r}")

    def _start_first_workers(self, children: list[Child]) -> None:
        """Nobody is watched while they are forked, so later ones are spawned."""
        workers = [child for child in children if isinstance(child, WorkerChild) and not child.launch.gateway_ports]
        if workers and not any(worker.started for worker in workers):
            for other in [child for child in children if child not in workers]:
                self._check(other, self._clock.advance(time.monotonic()))
            for worker, fork in zip(workers, fork_workers(len(workers), self.tree_tag, self._closing), strict=False):
                worker.start(self._clock.advance(time.monotonic()), fork)

    def _report_deaths(self) -> None:
        """Those that find no learner wait for one."""
        absent: set[str] = set()
        with contextlib.suppress(RedisDown):
            for run, death in list(self._deaths):
                if run not in absent and self._controls[run].report(death):
                    self._deaths.remove((run, death))
                else:
                    absent.add(run)
        del self._deaths[:-100]

    def _check(self, child: Child, now: float) -> None:
        if child.process is None:
            if now >= child.restart_at:
                child.start(now)
        elif (status := child.process.poll()) is not None:
            self._died(child, now, status, describe_exit(status))
        elif isinstance(child, WorkerChild):
            child.memory.read(now)
            seconds, (slot, call, _) = child.unchanged_for(now), child.call
            loads = 0.3 < (loading := child.watchdog.loading_seconds) < (child.watchdog.timeout or math.inf)
            if loads:  # past the deadline nobody speaks for it, and it loses its leases
                seconds, slot, call = loading, LOADING, "load"
            if (slot < 0 and not loads) or now - child.reported_at < 0.3:
                return
            child.reported_at = now
            if _stopped(child.process.pid):
                child.since = now  # a frozen worker loses its leases, but its env is not to blame
            elif 0 < child.watchdog.timeout <= seconds:
                system.ask_for_stack(child.process)
                time.sleep(0.1)
                self._died(child, now, None, f"passed the deadline of {child.watchdog.timeout:g} s (--step-timeout)")
            else:
                with contextlib.suppress(RedisDown):
                    self._controls[child.launch.run].report(Busy(child.name, slot, call, seconds))

    def _died(self, child: Child, now: float, status: int | None, how: str) -> None:
        """`status` is None for a worker that is ended because it hangs."""
        report, died_young = child.reap(), now - child.started < HEALTHY_SECONDS
        if isinstance(child, WorkerChild) and status == RELOAD and child.watchdog.read().slot < 0:
            return
        child.deaths += 1
        had_started, told_by_learner = not died_young, False
        if isinstance(child, WorkerChild):
            if status == FATAL and report:
                raise error_from_crash_report(report)
            if status == DONE and child.watchdog.read().slot < 0:
                self._children.remove(child)
                return
            death = _death(child, status, how, report)
            trace = take_journals(child.launch.journal_prefix, death.slot)
            self._deaths.append((child.launch.run, msgspec.structs.replace(death, trace=trace)))
            had_started = child.watchdog.timeout > 0  # it is set when the worker joins a run
            told_by_learner = child.local and had_started
        if not told_by_learner:
            log.warning("A %s on %s %s; starting another", child.label, socket.gethostname(), how)
        if had_started:
            child.failed_starts = 0
        elif status != system.KILLED:
            child.failed_starts += 1
        if child.failed_starts >= MAX_FAILED_STARTS:
            raise EnvError(
                f"The {child.label} {how} at its start, {MAX_FAILED_STARTS} times in a row", traceback=report
            )
        child.quick_deaths = child.quick_deaths + 1 if died_young else 0
        child.restart_at = now + min(0.05 * (2**child.quick_deaths - 1), MAX_BACKOFF)

    def close(self) -> None:
        """Workers go first, and get the time to deliver their steps and close their envs."""
        self._closing.set()
        self._thread.join()
        running = [child for child in self._children if child.process]
        workers = [child for child in running if isinstance(child, WorkerChild)]
        try:
            for worker in workers:
                system.ask_to_stop(worker.process)  # type: ignore[arg-type]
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
                child.reap()
            self._children.clear()
            for control in self._controls.values():
                control.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._reaper.kill()
            write_stdin(self._reaper, b"")
            self._reaper.wait()


def _death(worker: WorkerChild, status: int | None, how: str, report: str) -> Death:
    """It names the slot whose env is to blame, if one is."""
    slot, call, _ = worker.watchdog.read()
    if status is not None and (culprit := crashed_slot(report)) not in (None, slot):
        slot, call = culprit or 0, "its thread"  # the watchdog shows only the oldest call of all threads
    # A signal from another process finds a worker in some env by chance.
    if slot >= 0 and status not in system.ENDED_BY_OTHERS:
        return Death(worker.name, slot, f"{how} in {call}", report, worker.memory.last.peak, call=call)
    return Death(worker.name, None, how, report, worker.memory.last.peak)


def _stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return True
