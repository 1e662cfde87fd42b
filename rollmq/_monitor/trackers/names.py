"""Other names for those that a tracker would refuse."""

import zlib
from collections.abc import Callable

from rollmq._monitor.trackers.messages import Reply


class Names(dict[str, str]):
    """A changed name ends in a checksum of the real one, so that no two become one, in this start or a later one."""

    def __init__(self, allowed: Callable[[str], str], reply: Callable[[Reply], None]) -> None:
        self._allowed, self._reply = allowed, reply

    def __missing__(self, name: str) -> str:
        self[name] = self._allowed(name)
        if self[name] != name:
            self[name] += f"-{zlib.crc32(name.encode()):08x}"
            self._reply(Reply(warning=f"It does not take the name {name!r:.100}, which is {self[name]!r} there"))
        return self[name]
