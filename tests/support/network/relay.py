"""A TCP port that leads to another one, as a managed service's address does. It can be slow, and can be moved."""

import contextlib
import socket
import threading
import time


class Relay(contextlib.ExitStack):
    def __init__(self, port, bytes_per_second=float("inf")):
        super().__init__()
        self.target, self._rate = port, bytes_per_second  # a new target is for new connections only
        self.uploaded = 0
        self._listener = self._closed_at_the_end(socket.create_server(("127.0.0.1", 0)))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _closed_at_the_end(self, end):
        self.enter_context(end)
        self.callback(_hang_up, end)
        return end

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._closed_at_the_end(self._listener.accept()[0]):
                server = self._closed_at_the_end(socket.create_connection(("127.0.0.1", self.target)))
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, upward):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.uploaded += len(data) * upward
                time.sleep(len(data) / self._rate)
                sink.sendall(data)
        _hang_up(sink)


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
