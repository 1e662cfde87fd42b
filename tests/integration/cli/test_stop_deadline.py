"""A signal ends a command, whatever its main thread is doing."""

import signal
import subprocess
import sys

import pytest

START = """
import ctypes, os, signal, time
from rollmq._cli import interrupts
interrupts.STOP_SECONDS = 0.1
interrupts.handle_interrupts()
"""
HANGS = {
    "in compiled code": """
lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
libc.pthread_mutex_lock(lock)
os.system(f"(sleep 0.2; kill {os.getpid()}) &")
libc.pthread_mutex_lock(lock)
""",
    "in code that swallows the interrupt": """
try:
    signal.raise_signal(signal.SIGINT)
except BaseException:
    time.sleep(60)
""",
    "while it closes": """
interrupts.ignore_interrupts()
signal.raise_signal(signal.SIGTERM)
time.sleep(60)
""",
}
OTHERS = """
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.raise_signal(signal.SIGUSR1)
if not os.fork():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        os._exit(0)
os.wait()
time.sleep(0.4)
"""

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="it uses POSIX's signals")


def run(code):
    return subprocess.run([sys.executable, "-c", START + code], capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize("where", HANGS)
def test_a_command_that_hangs_is_ended(where):
    done = run(HANGS[where])
    assert done.returncode == 130 and "has not stopped in 0.1 s" in done.stderr


def test_other_signals_and_those_to_a_fork_end_nothing():
    assert run(OTHERS).returncode == 0
