"""Whether a broker is reached by IPv6. A name server may take seconds to say, so it is asked in another thread."""

import contextlib
import threading
import time
from dataclasses import dataclass
from functools import lru_cache
from socket import AF_INET6, getaddrinfo
from urllib.parse import urlsplit

FIRST_WAIT_SECONDS = 0.05
REPEAT_SECONDS = 5.0  # while the name is not known


@dataclass
class _Answer:
    only_ipv6: bool | None = None
    ask_at: float = 0.0


def has_only_ipv6(address: str) -> bool:
    """With IPv6 allowed, ZeroMQ would try only that address of a name which has both, where a broker takes IPv4.

    It is False until the name is known, so a caller asks again, and connects anew if the answer has changed.
    """
    answer = _answer_for(address)
    if answer.only_ipv6 is None and time.monotonic() >= answer.ask_at:
        wait, answer.ask_at = 0.0 if answer.ask_at else FIRST_WAIT_SECONDS, float("inf")
        (thread := threading.Thread(target=_look_up, args=(address, answer), daemon=True)).start()
        thread.join(wait)
    return bool(answer.only_ipv6)


@lru_cache(maxsize=1024)
def _answer_for(address: str) -> _Answer:
    is_name = address.startswith("tcp://") and "[" not in address and address[6:].strip("0123456789.:")
    return _Answer(None if is_name else address.startswith("tcp://["))


def _look_up(address: str, answer: _Answer) -> None:
    with contextlib.suppress(OSError, ValueError):
        answer.only_ipv6 = all(family == AF_INET6 for family, *_ in getaddrinfo(urlsplit(address).hostname, None))
    answer.ask_at = time.monotonic() + REPEAT_SECONDS
