"""A process for each env: the pool in the worker, and, run as a module, the process itself."""

import contextlib
import faulthandler
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from rollmq.schemas.clock import Watch
from rollmq.schemas.errors import Error
from rollmq.schemas.messages import RunSpec
from rollmq.workers import plain
from rollmq.workers.adapters import Facts
from rollmq.workers.host import Fault, Host, fault
from rollmq.workers.launch import EnvSource
from rollmq.workers.pools import Calls
from rollmq.workers.processes import ending, kill_family, python, read_words, spawn
from rollmq.workers.pulse import BUILD, CALLS, CLOSE, Pulse

CLOSE_SECONDS = 8.0
_Start = tuple[EnvSource, RunSpec, int]


class _Remote:
    def __init__(self, start: _Start, family: str) -> None:
        ours, theirs = socket.socketpair()
        self.tag, self.words = f"{family}{secrets.token_hex(4)}/", tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            fds = theirs.fileno(), self.words.fileno()
            self.process = spawn(python(__name__, *map(str, fds)), self.tag, pass_fds=fds, stdin=subprocess.DEVNULL)
        self.pipe = Connection(ours.detach())
        self.job: tuple[int, Any, float] | None = None  # the call under way, its caller, and when it began
        self.send(msgspec.msgpack.encode(start))

    def send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # its death is noticed where its answer is awaited
            self.pipe.send_bytes(data)

    def bury(self) -> str:
        kill_family(self.tag, [self.process.pid])
        self.process.wait()
        self.pipe.close()
        return read_words(self.words)


class ProcessPool:
    """An env that crashes or hangs here takes no other with it."""

    def __init__(self, env: EnvSource, spec: RunSpec, pulse: Pulse, family: str) -> None:
        self._env, self._spec, self._pulse, self._family = env, spec, pulse, family
        self._remotes: dict[int, _Remote] = {}
        self._selector = selectors.DefaultSelector()
        self._watch = Watch(time.monotonic())
        self._checked = 0.0
        # For `rollmq check`.
        self.seconds, self.calls, self.unclosed = [0.0] * len(CALLS), [0] * len(CALLS), 0

    def submit(self, call: int, calls: Calls) -> None:
        for caller, argument in calls:
            if not (remote := self._remotes.get(caller.slot)):
                self._pulse.enter(BUILD, caller.slot)
                remote = self._remotes[caller.slot] = _Remote((self._env, self._spec, caller.slot), self._family)
                self._pulse.leave()
            remote.job = call, caller, self._watch.advance(time.monotonic())
            self._selector.register(remote.pipe, selectors.EVENT_READ, remote)
            remote.send(plain.encode((call, argument)))

    def results(self, wait: float) -> Iterator[tuple[int, Calls]]:
        for key, _ in self._selector.select(wait):
            try:
                failed, seconds, result = plain.decode(key.data.pipe.recv_bytes())
            except (EOFError, OSError):
                yield self._lose(key.data, "")
                continue
            call, caller = self._finish(key.data)
            self.seconds[call] += seconds
            self.calls[call] += 1
            if failed or call == BUILD:
                result = Fault(*result) if failed else msgspec.msgpack.decode(result, type=Facts)
            yield call, [(caller, result)]
        if (now := self._watch.advance(time.monotonic())) - self._checked > 0.2:
            self._checked = now
            for remote in [remote for remote in self._remotes.values() if remote.job]:
                if remote.process.poll() is not None:  # a child of its own may hold the pipe open
                    yield self._lose(remote, "")
                elif remote.job and now - remote.job[2] >= self._spec.step_timeout:
                    remote.process.send_signal(signal.SIGUSR1)
                    time.sleep(0.1)
                    yield self._lose(remote, f"passed the deadline of {self._spec.step_timeout:g} s (--step-timeout)")

    def _finish(self, remote: _Remote) -> tuple[int, Any]:
        assert remote.job
        (call, caller, _), remote.job = remote.job, None
        self._selector.unregister(remote.pipe)
        return call, caller

    def _lose(self, remote: _Remote, how: str) -> tuple[int, Calls]:
        call, caller = self._finish(remote)
        words = self._remotes.pop(caller.slot).bury()
        return call, [(caller, Fault("crashed", f"{how or ending(remote.process.returncode)} in {CALLS[call]}", words))]

    def close(self, slots: Iterable[int]) -> None:
        closing = {slot: self._remotes.pop(slot) for slot in slots if slot in self._remotes}
        for remote in closing.values():
            if remote.job:
                self._finish(remote)
                remote.process.terminate()
            remote.pipe.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for slot, remote in closing.items():
            self._pulse.enter(CLOSE, slot)
            while remote.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
            remote.bury()
            self.unclosed += remote.process.returncode != 0
        self._pulse.leave()


def _serve(pipe: Connection, words_fd: int) -> bool:
    faulthandler.enable(words_fd)
    faulthandler.register(signal.SIGUSR1, words_fd)
    # After SIGTERM a call gets a moment to return, so that its env is in a state to be closed.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(2))
    source, spec, slot = msgspec.msgpack.decode(pipe.recv_bytes(), type=_Start)
    try:
        host = Host(source.factory(), slot, spec)
    except Error as error:
        pipe.recv_bytes()
        pipe.send_bytes(plain.encode((True, 0.0, fault(error, "build"))))
        return True
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):
        while True:
            call, argument = plain.decode(pipe.recv_bytes())
            try:
                started = time.perf_counter()
                result = host.calls[call](argument)
                seconds = time.perf_counter() - started
                answer = plain.encode((False, seconds, msgspec.msgpack.encode(result) if call == BUILD else result))
            except (Exception, SystemExit) as error:
                answer = plain.encode((True, 0.0, fault(error, CALLS[call])))
            pipe.send_bytes(answer)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return host.close()


if __name__ == "__main__":
    sys.exit(0 if _serve(Connection(int(sys.argv[1])), int(sys.argv[2])) else 1)
