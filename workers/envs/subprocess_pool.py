"""A process for each env: the pool in the worker, and, run as a module, the process itself."""

import contextlib
import secrets
import selectors
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from rollmq.brokers import system
from rollmq.schemas.errors import Error
from rollmq.schemas.pausable_clock import PausableClock
from rollmq.schemas.wire import plain_values
from rollmq.schemas.wire.orders import Task
from rollmq.schemas.wire.run_spec import RunSpec
from rollmq.workers.envs.adapter import EnvSpec
from rollmq.workers.envs.handle import EnvFailure, EnvHandle, Verdict, failure_of
from rollmq.workers.envs.pools import Calls
from rollmq.workers.supervision.launch_spec import EnvSource
from rollmq.workers.supervision.process_tree import (
    describe_exit,
    kill_process_tree,
    python_command,
    read_crash_report,
    spawn,
)
from rollmq.workers.supervision.stop_signal import StopRequest
from rollmq.workers.supervision.watchdog import BUILD, CALLS, CLOSE, Watchdog
from rollmq.workers.user_code.shared_state import StateWatch

CLOSE_SECONDS = 8.0
_Start = tuple[EnvSource, RunSpec, int]


class _Subprocess:
    def __init__(self, start: _Start, tree_tag: str) -> None:
        ours, theirs = system.socket_pair()
        self.tag, self.crash_report = f"{tree_tag}{secrets.token_hex(4)}/", tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            pipe, report = theirs.fileno(), self.crash_report.fileno()
            self.process = spawn(
                python_command(__name__, str(pipe), str(report)),
                self.tag,
                runs_envs=True,
                pass_fds=[report],
                pass_sockets=[pipe],
                stdin=subprocess.DEVNULL,
            )
        self.pipe = Connection(ours.detach())
        self.job: tuple[int, Any, float] | None = None  # the call under way, its caller, and when it began
        self.send(msgspec.msgpack.encode(start))

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # its death is noticed where its answer is awaited
            self.pipe.send_bytes(data)

    def reap(self) -> str:
        kill_process_tree(self.tag, [self.process.pid])
        self.process.wait()
        self.pipe.close()
        return read_crash_report(self.crash_report)


class ProcessPool:
    """An env that crashes or hangs here takes no other with it."""

    def __init__(self, env: EnvSource, spec: RunSpec, watchdog: Watchdog, tree_tag: str) -> None:
        self._env, self._spec, self._watchdog, self._tree_tag = env, spec, watchdog, tree_tag
        self._subprocesses: dict[int, _Subprocess] = {}
        self._selector = selectors.DefaultSelector()
        self._clock = PausableClock(time.monotonic())
        self._checked = 0.0
        self._verdict = Verdict()
        # For `rollmq check`.
        self.seconds, self.calls, self.unclosed = [0.0] * len(CALLS), [0] * len(CALLS), 0

    def submit(self, call: int, calls: Calls) -> None:
        for caller, argument in calls:
            if not (child := self._subprocesses.get(caller.slot)):
                self._watchdog.enter(BUILD, caller.slot)
                child = self._subprocesses[caller.slot] = _Subprocess(
                    (self._env, self._spec, caller.slot), self._tree_tag
                )
                self._watchdog.leave()
            child.job = call, caller, self._clock.advance(time.monotonic())
            self._selector.register(child.pipe, selectors.EVENT_READ, child)
            child.send(plain_values.encode((call, argument)))

    def results(self, wait: float) -> Iterator[tuple[int, Calls]]:
        if not self._selector.get_map():  # Windows cannot select among no sockets
            time.sleep(wait)
            return
        for key, _ in self._selector.select(wait):
            try:
                failed, seconds, result, *verdict = plain_values.decode(key.data.pipe.recv_bytes())
            except (EOFError, OSError):
                yield self._crashed(key.data, "")
                continue
            call, caller = self._finish(key.data)
            self._verdict = Verdict(*verdict) if verdict else self._verdict
            self.seconds[call] += seconds
            self.calls[call] += 1
            if failed or call == BUILD:
                result = EnvFailure(*result) if failed else msgspec.msgpack.decode(result, type=EnvSpec)
            yield call, [(caller, result)]
        if (now := self._clock.advance(time.monotonic())) - self._checked > 0.2:
            self._checked = now
            for child in [child for child in self._subprocesses.values() if child.job]:
                if child.process.poll() is not None:  # a child of its own may hold the pipe open
                    yield self._crashed(child, "")
                elif child.job and now - child.job[2] >= self._spec.step_timeout:
                    system.ask_for_stack(child.process)
                    time.sleep(0.1)
                    yield self._crashed(child, f"passed the deadline of {self._spec.step_timeout:g} s (--step-timeout)")

    def inspect(self, tasks: Sequence[Task]) -> Verdict:
        return self._verdict

    def _finish(self, child: _Subprocess) -> tuple[int, Any]:
        assert child.job
        (call, caller, _), child.job = child.job, None
        self._selector.unregister(child.pipe)
        return call, caller

    def _crashed(self, child: _Subprocess, how: str) -> tuple[int, Calls]:
        call, caller = self._finish(child)
        report = self._subprocesses.pop(caller.slot).reap()
        summary = f"{how or describe_exit(child.process.returncode)} in {CALLS[call]}"
        return call, [(caller, EnvFailure("crashed", summary, report, call=CALLS[call]))]

    def close(self, slots: Iterable[int]) -> None:
        closing = {slot: self._subprocesses.pop(slot) for slot in slots if slot in self._subprocesses}
        for child in closing.values():
            if child.job:
                self._finish(child)
                system.ask_to_stop(child.process)
            child.pipe.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for slot, child in closing.items():
            self._watchdog.enter(CLOSE, slot)
            while child.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
            child.reap()
            self.unclosed += child.process.returncode != 0
        self._watchdog.leave()


def _serve(pipe: Connection, crash_report_fd: int) -> bool:
    system.serve_parent(crash_report_fd)
    # A call gets a moment to return, so that its env is in a state to be closed.
    stop = StopRequest(2.0, lambda: None, _interrupt)
    stop.listen()
    source, spec, slot = msgspec.msgpack.decode(pipe.recv_bytes(), type=_Start)
    try:
        watch = StateWatch(factory := source.factory(), spec, try_copies=None)
        handle = EnvHandle(factory, slot, spec, watch)
    except Error as error:
        pipe.recv_bytes()
        pipe.send_bytes(plain_values.encode((True, 0.0, failure_of(error, "build"))))
        return True
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            call, argument = plain_values.decode(pipe.recv_bytes())
            try:
                started = time.perf_counter()
                result = handle.calls[call](argument)
                seconds = time.perf_counter() - started
                result = msgspec.msgpack.encode(result) if call == BUILD else result
                verdict = watch.verdict()
                answer = plain_values.encode((False, seconds, result, *(verdict if any(verdict) else ())))
            except (Exception, SystemExit) as error:
                answer = plain_values.encode((True, 0.0, failure_of(error, CALLS[call])))
            pipe.send_bytes(answer)
    stop.cancel()
    return handle.close()


def _interrupt() -> None:
    raise KeyboardInterrupt


if __name__ == "__main__":
    to_worker = Connection(system.inherited_socket(int(sys.argv[1])).detach())
    sys.exit(0 if _serve(to_worker, system.inherited_file(int(sys.argv[2]))) else 1)
