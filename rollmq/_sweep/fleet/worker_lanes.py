"""The processes of one `rollmq worker` command. They serve its run, or the lanes of a sweep that has the run's name."""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from rollmq.brokers.control.redis_connection import RedisDown
from rollmq.brokers.control.redis_messaging import FleetControl
from rollmq.brokers.security.senders import owned_name
from rollmq.schemas.errors import Timeout
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.wire.sweep_messages import Offer, lane_name
from rollmq.workers.supervision.launch_spec import Launch
from rollmq.workers.supervision.supervisor import Supervisor

log = logging.getLogger("rollmq")

POLL_SECONDS = 0.1
ASK_SECONDS = 0.4


class _Processes:
    """A supervisor for each run that this machine serves."""

    def __init__(self, launch: Launch, heartbeat: Callable[[], None]) -> None:
        self._launch, self._heartbeat = launch, heartbeat
        self.supervisors: dict[str, Supervisor] = {}
        self._counts: dict[str, int] = {}

    def arrange(self, counts: Mapping[str, int]) -> None:
        """Makes so many processes serve each of these runs, and none any other."""
        self._close([run for run in self.supervisors if counts.get(run, 0) < self._counts[run]])
        for run, count in counts.items():
            if missing := count - self._counts.get(run, 0):
                # A lane may lie idle for as long as its sweep lasts.
                launch = self._launch if run == self._launch.run else replace(self._launch, run=run, wait=math.inf)
                self._counts[run] = count
                if run not in self.supervisors:
                    self.supervisors[run] = Supervisor(self._heartbeat)
                self.supervisors[run].add_workers(launch, missing)

    def _close(self, runs: Collection[str]) -> None:
        """All at once, so that they drain within one --drain."""
        with ThreadPoolExecutor(max(len(runs), 1)) as threads:
            list(threads.map(Supervisor.close, [self.supervisors[run] for run in runs]))
        for run in runs:
            del self.supervisors[run], self._counts[run]

    def close(self) -> None:
        self._close(list(self.supervisors))


def serve_runs_and_sweeps(launch: Launch, procs: int, heartbeat: Callable[[], None]) -> None:
    """Returns when the last run or sweep has ended, and no other has come within --wait."""
    offer = Offer(owned_name(launch.redis, secrets.token_hex(8)), procs, launch.max_slots)
    clock = PausableClock(time.monotonic())
    control, processes = FleetControl(launch.redis, launch.run, timeout=1.0), _Processes(launch, heartbeat)
    asked_at, heard_at, outage = -math.inf, 0.0, ""
    with contextlib.closing(control), contextlib.closing(processes):
        processes.arrange({launch.run: procs})
        while all(supervisor.alive for supervisor in processes.supervisors.values()):
            heartbeat()
            now = clock.advance(time.monotonic())
            if now - asked_at >= ASK_SECONDS:
                try:
                    asked_at, outage = now, ""
                    heard_at = now if _follow_sweep(control, offer, launch.run, processes) else heard_at
                except RedisDown as error:
                    outage = str(error)
            if launch.run not in processes.supervisors and now - heard_at >= launch.wait + ASK_SECONDS:
                if outage:
                    raise Timeout(f"Redis has not answered for {launch.wait:g} s: {outage}. Start it, or raise --wait.")
                return
            time.sleep(POLL_SECONDS)
        for supervisor in processes.supervisors.values():
            if supervisor.error:
                raise supervisor.error


def _follow_sweep(control: FleetControl, offer: Offer, run: str, processes: _Processes) -> bool:
    """Whether a sweep has the run's name. Without one, the lanes are kept until a plain run needs their processes."""
    if not (shares := control.shares()):
        # The shares are read again, since a sweep may have taken the name just now.
        if run not in processes.supervisors and control.holder() and not control.shares():
            processes.arrange({run: offer.procs})
        return False
    control.offer(offer)
    counts = shares.procs.get(offer.name)
    if counts and sum(counts) <= offer.procs:
        if run in processes.supervisors:
            log.info("A sweep has the name %r, so the workers serve its trials", run)
        processes.arrange({lane_name(run, lane): count for lane, count in enumerate(counts)})
    return True
