"""A running game: its process, if rollmq has started it, and its connection."""

import contextlib
import logging
import socket
import subprocess
import time
from collections.abc import Callable
from typing import Any

import msgspec

from rollmq.schemas.errors import ProtocolError, UsageError
from rollmq.workers.supervision.process_tree import describe_exit, kill_process_tree, spawn

log = logging.getLogger("rollmq")

HOST = "127.0.0.1"  # the plugin connects nowhere else, and has no authentication
MAX_MESSAGE_BYTES = 1 << 28
NOTICE_SECONDS, QUIT_SECONDS, POLL_SECONDS = 15.0, 2.0, 0.1
_NEEDS_SYNC = "Its main scene needs the plugin's Sync node in training mode, and at least one AIController"


class GameFailure(Exception):
    """The game has ended. It is no rollmq.Error, so the env is built again, as after any other exception."""


class Game:
    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._socket: socket.socket | None = None
        self._tag, self._deadline = "", 0.0

    def start(self, command: Callable[[int], list[str]], tag: str, seconds: float) -> None:
        """`command` takes the port. The game and all that it starts carry a tag under `tag`."""
        with socket.create_server((HOST, 0)) as listener:
            words = command(port := listener.getsockname()[1])
            self._tag = f"{tag}godot-{port}/"
            try:
                self._process = spawn(words, self._tag, stdin=subprocess.DEVNULL)
            except OSError as error:
                raise UsageError(f"{words[0]} does not run ({error.strerror}). Export it for this system") from None
            self._accept(listener, seconds, _NEEDS_SYNC)

    def wait_for_editor(self, port: int, seconds: float) -> None:
        try:
            listener = socket.create_server((HOST, port))
        except OSError as error:
            raise UsageError(f"port {port} is not free ({error.strerror}). Stop the trainer that uses it") from None
        with listener:
            log.warning("Waiting for a Godot game on port %d. Press Play in the editor", port)
            self._accept(listener, seconds, "Start it after rollmq, on the same machine")

    def _accept(self, listener: socket.socket, seconds: float, advice: str) -> None:
        listener.settimeout(POLL_SECONDS)
        started, told = time.monotonic(), self._process is None
        while True:
            with contextlib.suppress(TimeoutError):
                self._socket = listener.accept()[0]
                break
            if self._process and (status := self._process.poll()) is not None:
                raise GameFailure(f"the game {describe_exit(status)} before it connected. Its output is above")
            if (waited := time.monotonic() - started) > seconds:
                raise UsageError(f"the game did not connect within {seconds:.3g} s (see --step-timeout). {advice}")
            if waited > NOTICE_SECONDS and not told:
                told = True
                log.warning("The game has not connected yet. %s", advice)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._deadline = started + seconds

    def send(self, message: dict[str, Any]) -> None:
        assert self._socket
        self._socket.settimeout(None)
        try:
            self._socket.sendall(_framed(message))
        except OSError:
            raise self._failure() from None

    def receive(self, by_deadline: bool = False) -> bytes:
        """Without the start's deadline, a game that hangs is left to the worker's supervisor, as any env is."""
        size = int.from_bytes(self._read(4, by_deadline), "little")
        if size > MAX_MESSAGE_BYTES:
            raise ProtocolError(
                f"the game announced a message of {size:,} bytes; the limit is {MAX_MESSAGE_BYTES:,}. If it is a "
                "game of Godot RL Agents, give it fewer agents or smaller images"
            )
        return self._read(size, by_deadline)

    def _read(self, size: int, by_deadline: bool) -> bytes:
        assert self._socket
        self._socket.settimeout(POLL_SECONDS)
        parts = []
        while size:
            try:
                part = self._socket.recv(min(size, 1 << 20))
            except TimeoutError:
                if by_deadline and time.monotonic() > self._deadline:
                    raise UsageError("the game connected, but did not describe itself. Its output is above") from None
                if not self._process or self._process.poll() is None:
                    continue
                part = b""  # a child of the dead game holds the connection open
            except OSError:
                part = b""
            if not part:
                raise self._failure()
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _failure(self) -> GameFailure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process:
                return GameFailure(f"the game {describe_exit(self._process.wait(QUIT_SECONDS))}")
        return GameFailure("the game closed its connection")

    def close(self) -> None:
        """Asks the game to quit, so that it can save what it has, and then makes sure."""
        connection, self._socket, process, self._process = self._socket, None, self._process, None
        try:
            if connection:
                with connection, contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    connection.settimeout(QUIT_SECONDS)
                    connection.sendall(_framed({"type": "close"}))
                    if process:
                        process.wait(QUIT_SECONDS)
        finally:
            if process:
                process.kill()
                kill_process_tree(self._tag)
                process.wait()


def _framed(message: dict[str, Any]) -> bytes:
    data = msgspec.json.encode(message)
    return len(data).to_bytes(4, "little") + data
