"""Processes, signals and file locks on Windows.

Each child is in a job object, which holds all its descendants, and which Windows ends when the parent closes it or
dies. Two events stand in for signals. The parent copies those, and any files and sockets, into the child before it
runs, and lists the copies in shared memory that is named for the child's pid.
"""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"  # so that type checkers on other systems stop here

import contextlib
import ctypes
import faulthandler
import functools
import io
import json
import mmap
import msvcrt
import os
import signal
import socket
import struct
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

WINDOWS = True
TAG = "ROLLMQ_FAMILY"
STOP = signal.SIGINT  # the only one that ends a `time.sleep`
INTERRUPTS = signal.SIGINT, signal.SIGTERM, signal.SIGBREAK
KILLED = int(signal.SIGTERM)  # from psutil and os.kill. taskkill's is 1, which an env's own exit may be too
ENDED_BY_OTHERS = KILLED, 0xC000013A

_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC000013A: "Ctrl-C",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_CREATE_SUSPENDED, _PROCESS_ALL_ACCESS, _DUPLICATE_SAME_ACCESS, _INFINITE = 4, 0x1FFFFF, 2, 0xFFFFFFFF
_JOB_ACCOUNTING, _JOB_LIMITS, _ALREADY_EXISTS = 1, 9, 183
_KILL_ON_JOB_CLOSE, _DIE_ON_UNHANDLED_EXCEPTION = 0x2000, 0x400  # the latter, or a crash would wait in a dialog
_LOCKED_BYTE = 2**31 - 2  # past the end, because nobody else can read a locked byte


def _kernel32(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    def checked(value: Any, *_: Any) -> Any:
        if not value and result is not DWORD:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = getattr(ctypes.WinDLL("kernel32", use_last_error=True), name)
    function.restype, function.argtypes, function.errcheck = result, arguments, checked
    return function


_open_process = _kernel32("OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_duplicate = _kernel32("DuplicateHandle", BOOL, HANDLE, HANDLE, HANDLE, LPVOID, DWORD, BOOL, DWORD)
_close = _kernel32("CloseHandle", BOOL, HANDLE)
_create_event = _kernel32("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
_set_event = _kernel32("SetEvent", BOOL, HANDLE)
_wait_for_any = _kernel32("WaitForMultipleObjects", DWORD, DWORD, LPVOID, BOOL, DWORD)
_create_job = _kernel32("CreateJobObjectW", HANDLE, LPVOID, LPVOID)
_configure_job = _kernel32("SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
_query_job = _kernel32("QueryInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID)
_assign_to_job = _kernel32("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_terminate_job = _kernel32("TerminateJobObject", BOOL, HANDLE, DWORD)


class _Child(NamedTuple):
    tag: str
    job: int
    stop: int
    stack: int
    handles: contextlib.ExitStack


_children: dict[int, _Child] = {}  # by pid, which Windows does not reuse while we hold the process's handle


def start_process(
    command: Sequence[str],
    environment: Mapping[str, str],
    pass_fds: Sequence[int] = (),
    pass_sockets: Sequence[int] = (),
    **options: Any,
) -> subprocess.Popen:
    if command[0] == sys.executable != (python := getattr(sys, "_base_executable", sys.executable)):
        # A venv's python.exe only starts the real one, under another pid. multiprocessing skips it in this way too.
        command, environment = [python, *command[1:]], {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    tag = environment[TAG]  # a process without one is to outlive us
    flags = subprocess.CREATE_NEW_PROCESS_GROUP | (_CREATE_SUSPENDED if tag else 0)  # Ctrl-C is for us alone
    process = subprocess.Popen(command, env=environment, creationflags=flags, **options)
    if tag:
        try:
            _adopt(process.pid, tag, pass_fds, pass_sockets)
            psutil.Process(process.pid).resume()
        except BaseException:
            process.kill()
            raise
    return process


def _adopt(pid: int, tag: str, fds: Sequence[int], sockets: Sequence[int]) -> None:
    def own(handle: int) -> int:
        handles.callback(_close, handle)
        return handle

    def copy(handle: int) -> int | None:
        _duplicate(-1, handle, process, ctypes.byref(theirs := HANDLE()), 0, False, _DUPLICATE_SAME_ACCESS)
        return theirs.value

    def share(number: int) -> str:
        borrowed = socket.socket(fileno=number)
        try:
            return borrowed.share(pid).hex()
        finally:
            borrowed.detach()

    with contextlib.ExitStack() as handles:
        process, job = own(_open_process(_PROCESS_ALL_ACCESS, False, pid)), own(_create_job(None, None))
        limits = struct.pack("=16xI124x", _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
        _configure_job(job, _JOB_LIMITS, limits, len(limits))
        _assign_to_job(job, process)
        stop, stack = (own(_create_event(None, False, False, None)) for _ in range(2))
        copies = {
            "events": [copy(stop), copy(stack)],
            "files": {fd: copy(msvcrt.get_osfhandle(fd)) for fd in fds},
            "sockets": {number: share(number) for number in sockets},
        }
        handles.enter_context(_shared_memory(pid)).write(json.dumps(copies).encode())
        _children[pid] = _Child(tag, job, stop, stack, handles.pop_all())


def _shared_memory(pid: int) -> mmap.mmap:
    return mmap.mmap(-1, 1 << 16, tagname=f"rollmq-handles-{pid}")


@functools.cache
def _inherited() -> dict[str, Any]:
    with _shared_memory(os.getpid()) as memory:
        return json.loads(memory.read().rstrip(b"\0"))


def inherited_file(number: int) -> int:
    return msvcrt.open_osfhandle(_inherited()["files"][str(number)], os.O_RDWR | os.O_NOINHERIT)


def inherited_socket(number: int) -> socket.socket:
    shared = socket.fromshare(bytes.fromhex(_inherited()["sockets"][str(number)]))
    shared.set_inheritable(False)
    return shared


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:  # they speak TCP here, which would hold back a short write
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def serve_parent(crash_report_fd: int) -> None:
    def answer() -> None:
        while (event := _wait_for_any(2, events, False, _INFINITE)) in (0, 1):
            if event:
                faulthandler.dump_traceback(crash_report_fd)
            elif signal.getsignal(STOP) is signal.default_int_handler:
                os._exit(KILLED)
            else:
                interrupt_main_thread()

    events = (HANDLE * 2)(*_inherited()["events"])
    faulthandler.enable(crash_report_fd)
    threading.Thread(target=answer, name="rollmq-signals", daemon=True).start()


def ask_to_stop(process: subprocess.Popen) -> None:
    _set_event(_children[process.pid].stop)


def ask_for_stack(process: subprocess.Popen) -> None:
    _set_event(_children[process.pid].stack)


def interrupt_main_thread() -> None:
    signal.raise_signal(STOP)


def is_orphan(first_parent: int) -> bool:
    return False  # its job would have ended it


def process_tree(tag: str) -> list[psutil.Process]:
    """Only of this process's own children, and without the descendants whose parents have ended."""
    found = []
    for pid, child in list(_children.items()):
        if child.tag.startswith(tag):
            with contextlib.suppress(psutil.Error):
                found += [process := psutil.Process(pid), *process.children(recursive=True)]
    return found


def terminate_leaders(tag: str) -> list[int]:
    return []  # their jobs have ended with their parent


def kill_process_tree(tag: str, leaders: Sequence[int] = ()) -> None:
    """It waits a while for them to go, because no folder can be removed in which they have a file open."""
    for pid in [pid for pid, child in list(_children.items()) if child.tag.startswith(tag)]:
        if child := _children.pop(pid, None):
            with child.handles:
                _terminate_job(child.job, KILLED)
                deadline = time.monotonic() + 2
                while _active_processes(child.job) and time.monotonic() < deadline:
                    time.sleep(0.005)


def _active_processes(job: int) -> int:
    _query_job(job, _JOB_ACCOUNTING, counts := ctypes.create_string_buffer(48), len(counts), None)
    return struct.unpack("=40xI4x", counts)[0]


def describe_exit(status: int) -> str:
    if status == KILLED:
        return "was killed"
    if status >> 28 == 0xC:
        return f"died of {_FAULTS.get(status, 'an exception')} (0x{status:X})"
    return f"exited with status {ctypes.c_int32(status).value}"


def lower_priority() -> None:
    psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)


def prepare_output() -> None:
    """A pipe or a file would get the local code page, in which printing most of Unicode raises an error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def private_folder() -> str:
    return tempfile.mkdtemp(prefix="rollmq-")


def try_lock(file: IO[Any]) -> bool:
    position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
    os.lseek(file.fileno(), _LOCKED_BYTE, os.SEEK_SET)
    try:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    finally:
        os.lseek(file.fileno(), position, os.SEEK_SET)
    return True


def remove_lock_file(file: IO[Any]) -> None:
    file.close()
    os.unlink(file.name)  # which fails if another process has opened it meanwhile


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """By an event that is named for the folder's id, because a file open in it would forbid renaming it."""
    ctypes.set_last_error(0)
    event = _create_event(None, False, False, f"Global\\rollmq-folder-{folder.stat().st_ino}")
    try:
        if ctypes.get_last_error() == _ALREADY_EXISTS:
            raise BlockingIOError
        yield
    finally:
        _close(event)


def rename_over(source: Path, target: Path) -> None:
    """Windows refuses while any program has either file open, so readers and virus scanners get time to finish."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline and not target.is_dir():
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.01)
    source.replace(target)
