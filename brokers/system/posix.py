"""Processes, signals and file locks on Linux and macOS.

Each child leads its own session and carries a tag in its environment, which its descendants inherit. The session
catches those that clear their environment; the tag catches those that leave the session.
"""

import contextlib
import faulthandler
import fcntl
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import psutil  # later, because every command imports this module

WINDOWS = False
TAG = "ROLLMQ_FAMILY"
STOP = signal.SIGVTALRM  # which ends a process that has no handler yet
INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP  # by which users and schedulers stop a command
KILLED = -signal.SIGKILL  # the status of a process that was ended by force
ENDED_BY_OTHERS = KILLED, -signal.SIGTERM, -signal.SIGHUP
NICENESS = 5


def start_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    pass_fds: Sequence[int] = (),
    pass_sockets: Sequence[int] = (),
    **options: Any,
) -> subprocess.Popen:
    """The child hands these same numbers to `inherited_file` and `inherited_socket`."""
    passed = (*pass_fds, *pass_sockets)
    return subprocess.Popen(command, env=environment, start_new_session=True, pass_fds=passed, **options)


def inherited_file(number: int) -> int:
    return number


def inherited_socket(number: int) -> socket.socket:
    return socket.socket(fileno=number)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair()


def serve_parent(crash_report_fd: int) -> None:
    """Called first thing in a child that is to answer `ask_to_stop` and `ask_for_stack`."""
    faulthandler.enable(crash_report_fd)
    faulthandler.register(signal.SIGUSR1, crash_report_fd)


def ask_to_stop(process: subprocess.Popen) -> None:
    """It gets STOP, even if it is frozen."""
    process.send_signal(STOP)
    process.send_signal(signal.SIGCONT)


def ask_for_stack(process: subprocess.Popen) -> None:
    process.send_signal(signal.SIGUSR1)


def interrupt_main_thread() -> None:
    """With STOP."""
    signal.pthread_kill(threading.main_thread().ident or 0, STOP)


def is_orphan(first_parent: int) -> bool:
    return os.getppid() != first_parent


def process_tree(tag: str) -> "list[psutil.Process]":
    import psutil

    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(TAG, "").startswith(tag):
                found.append(process)
    return found


def terminate_leaders(tag: str) -> list[int]:
    """Asks those processes of a tree that lead a session to end, and returns their pids."""
    import psutil

    leaders = []
    for process in process_tree(tag):
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == process.pid:
                leaders.append(process.pid)
                process.terminate()
                process.send_signal(signal.SIGCONT)
    return leaders


def kill_process_tree(tag: str, leaders: Sequence[int] = ()) -> None:
    for pid in {*leaders, *(process.pid for process in process_tree(tag))}:
        for kill in (os.killpg, os.kill)[: 1 if pid in leaders else 2]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with contextlib.suppress(ValueError):
        return f"died of {signal.Signals(-status).name}"
    return f"died of signal {-status}"


def lower_priority() -> None:
    """Lowers this process's priority. Linux may share the CPU out among sessions first, so its session's too."""
    os.nice(NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(NICENESS))


def prepare_output() -> None:
    """Called by a command before it prints."""


def private_folder() -> str:
    """A new one that is closed to other users. It may hold Unix sockets, whose paths have about 100 bytes at most."""
    return tempfile.mkdtemp(prefix="rollmq-", dir="/tmp" if len(tempfile.gettempdir()) > 60 else None)


def try_lock(file: IO[Any]) -> bool:
    """The lock ends when the file is closed or its process dies. Others can still read the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove_lock_file(file: IO[Any]) -> None:
    with file:
        os.unlink(file.name)


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if it is locked already. The folder may be renamed or removed meanwhile."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(handle)


def rename_over(source: Path, target: Path) -> None:
    source.replace(target)
