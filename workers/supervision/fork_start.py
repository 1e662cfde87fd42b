"""Starts many workers for the price of one, on Linux. Most of a worker's start is the importing of libraries.

One process imports them, forks the workers, and is ended. The supervisor adopts the forks, which have run none of the
user's code, and gives each what `spawn` would have given it. From then on nothing tells them from other workers.
"""

import contextlib
import ctypes
import gc
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from typing import Any

import msgspec

from rollmq.brokers.system import TAG
from rollmq.workers.supervision.process_tree import kill_process_tree, python_command, spawn, write_stdin

MIN_WORKERS = 4  # fewer gain little by it
_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
_MAX_NAME_BYTES = 200
_adopting = threading.Lock()


class Fork:
    """A worker that waits for its launch. It has those parts of `subprocess.Popen` that a supervisor uses."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid, self._channel = pid, channel
        self.returncode: int | None = None

    def become(self, tag: str, pass_fds: Sequence[int]) -> "Fork":
        reader, writer = os.pipe()
        self.stdin = open(writer, "wb")  # noqa: SIM115  (closed by `write_stdin`)
        with self._channel, contextlib.suppress(OSError):  # its death shows in `poll`
            socket.send_fds(self._channel, [msgspec.msgpack.encode((tag, [0, *pass_fds]))], [reader, *pass_fds])
        os.close(reader)
        return self

    def poll(self) -> int | None:
        return self._wait(os.WNOHANG)

    def wait(self) -> int | None:
        return self._wait(0)

    def _wait(self, options: int) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # the user's program ignores SIGCHLD
                pid, status = self.pid, 0
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def fork_workers(count: int, tree_tag: str, closing: threading.Event) -> list[Fork]:
    """So many, or none where they are better spawned or cannot be forked. It returns early when `closing` is set."""
    if sys.platform != "linux" or count < MIN_WORKERS:
        return []
    ours, theirs = zip(*(socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(count)), strict=True)
    tag, fds = f"{tree_tag}{'0' * _MAX_NAME_BYTES}/", [end.fileno() for end in theirs]
    starter = spawn(python_command("rollmq.workers"), tag, runs_envs=True, pass_fds=fds)
    write_stdin(starter, msgspec.msgpack.encode(fds))
    for end in theirs:
        end.close()
    pids = [_read_pid(end, closing) for end in ours]
    _adopt_children(starter)
    if all(children := [pid and _is_child(pid) for pid in pids]):
        return list(map(Fork, pids, ours))
    kill_process_tree(tag)
    for end, pid, is_child in zip(ours, pids, children, strict=True):
        end.close()
        if is_child:
            Fork(pid, end).wait()
    return []


def _read_pid(channel: socket.socket, closing: threading.Event) -> int:
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    while not poller.poll(50):
        if closing.is_set():
            return 0
    return int(channel.recv(32) or 0)


def _adopt_children(starter: Any) -> None:
    """This process takes in orphans only while the starter dies, because it may be the user's own program."""
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    with _adopting:
        prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        starter.kill()
        starter.wait()
        prctl(_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _is_child(pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


# In the starter, and in its forks.


def fork_and_wait(fds: list[int]) -> bytes:
    """Returns only in a fork, with what the supervisor has then written to its stdin."""
    gc.freeze()  # or each fork's first collection would copy the memory that they share
    for index, fd in enumerate(fds):
        if os.fork() == 0:
            for other in fds[index + 1 :]:
                os.close(other)
            return _await_launch(fd)
        os.close(fd)
    while True:
        signal.pause()


def _await_launch(fd: int) -> bytes:
    os.setsid()
    with socket.socket(fileno=fd) as channel:
        channel.send(b"%d" % os.getpid())
        data, received, _, _ = socket.recv_fds(channel, 1 << 16, 16)
    if not data:
        os._exit(0)
    tag, numbers = msgspec.msgpack.decode(data)
    _renumber(received, numbers)
    _set_tag(tag)
    if generators := sys.modules.get("numpy.random"):  # Python's own generator is seeded anew by a fork
        generators.seed()
    with open(0, "rb", closefd=False) as stdin:
        return stdin.read()


def _renumber(fds: list[int], numbers: list[int]) -> None:
    """By way of numbers above all of both, so that no file is closed before it has been moved."""
    above = range(max(*fds, *numbers) + 1, sys.maxsize)
    for sources, targets in ((fds, above), (above, numbers)):
        for source, target in zip(sources, targets, strict=False):
            os.dup2(source, target)
            os.close(source)


def _set_tag(tag: str) -> None:
    """Other processes see the environment only as it lies in memory since the start, so that is overwritten too."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype, room = ctypes.c_void_p, len(os.fsencode(os.environ[TAG]))
    ctypes.memmove(getenv(TAG.encode()), os.fsencode(tag).ljust(room, b"/"), room)
    os.environ[TAG] = tag
