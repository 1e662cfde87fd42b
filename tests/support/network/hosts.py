"""Network namespaces as machines on one switch, with no way out."""

import contextlib
import secrets
import subprocess
import sys
from pathlib import Path

import pytest


def ip(*words):
    subprocess.run(["ip", *map(str, words)], capture_output=True, text=True, check=True)


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


class Hosts(contextlib.ExitStack):
    def connect(self, *names, delay=0.0, loss=0.0):
        self._prefix = f"rollmq-{secrets.token_hex(4)}"
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        try:
            switch = self._space("switch")
            for name, address in self.addresses.items():
                space = self._space(name)
                ip("-n", switch, "link", "add", "name", name, "up", "type", "veth", "peer", "eth0", "netns", space)
                ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
                ip("-n", space, "link", "set", "eth0", "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces are not allowed here: {getattr(error, 'stderr', error)}")
        command = [*self.on("switch"), sys.executable, Path(__file__).with_name("switch.py"), delay, loss, *names]
        self._switch = self.enter_context(running(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert self._switch.stdout.readline() == "ready\n"

    def _space(self, name):
        ip("netns", "add", space := f"{self._prefix}-{name}")
        self.callback(ip, "netns", "delete", space)
        ip("-n", space, "link", "set", "lo", "up")
        return space

    def on(self, name):
        """What to put before a command."""
        return ["ip", "netns", "exec", f"{self._prefix}-{name}"]

    def start(self, name, *command, **options):
        return self.enter_context(running(*self.on(name), *command, **options))

    def cut_off(self, *names):
        print(*names, file=self._switch.stdin, flush=True)

    def frames(self):
        """Stops the switch. Those that it passed, lost and cut off."""
        self._switch.terminate()
        return list(map(int, self._switch.stdout.readline().split()))
