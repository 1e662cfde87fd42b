"""Reaching Redis."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import redis

from rollmq.schemas.errors import Error, Timeout, UsageError

log = logging.getLogger("rollmq")


class RedisDown(Error):
    """Redis did not answer this time; the caller may try again."""


def redact(url: str) -> str:
    return re.sub(r"(?<=password=)[^&]*", "***", re.sub(r"^(\w+://)?.*@", r"\1***@", url))


def client(url: str, timeout: float = 5.0) -> redis.Redis:
    """A client that never retries by itself. It connects at its first command."""
    try:
        result = redis.Redis.from_url(url, socket_timeout=timeout, socket_connect_timeout=min(timeout, 2.0))
    except ValueError:
        raise UsageError(f"{redact(url)!r} is not a Redis URL. Write it as redis://HOST:PORT.") from None
    if "protocol" in result.connection_pool.connection_kwargs:
        raise UsageError("Leave `protocol` out of the Redis URL: it changes the shape of Redis's replies.")
    return result


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        raise Error(f"Redis refused access: {error}. Give the password as redis://:PASSWORD@HOST:PORT.") from None
    except redis.RedisError as error:
        raise RedisDown(str(error).rstrip(".")) from None


def reach(url: str, seconds: float, quiet: float = 1.0) -> None:
    """Returns once Redis answers, so that a run's parts can start in any order."""
    started, told = time.monotonic(), False
    with client(url, timeout=2.0) as connection:
        while True:
            try:
                with translated():
                    connection.ping()
                return
            except RedisDown as error:
                waited = time.monotonic() - started
                if waited >= seconds:
                    raise Timeout(
                        f"Cannot reach Redis at {redact(url)}: {error}. Start redis-server there, or correct --redis."
                    ) from None
                if waited >= quiet and not told:
                    log.warning("Waiting up to %g s for Redis at %s (--connect-timeout)", seconds, redact(url))
                    told = True
                time.sleep(0.01 if waited < quiet else 0.2)
