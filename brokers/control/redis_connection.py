"""Connecting to Redis, and turning its errors into ours."""

import hashlib
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import redis

from rollmq.brokers.security.credentials import PASSWORD
from rollmq.schemas.errors import Error, Timeout, UsageError

log = logging.getLogger("rollmq")

_PIN = re.compile(r"#([0-9a-f]{64})$")


class RedisDown(Error):
    """Redis did not answer this time; the caller may try again."""


def redact(url: str) -> str:
    return re.sub(r"(?<=password=)[^&]*", "***", re.sub(r"^(\w+://)?.*@", r"\1***@", _PIN.sub("", url)))


def client(url: str, timeout: float = 5.0) -> redis.Redis:
    """A client that never retries by itself. It connects at its first command."""
    options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": min(timeout, 2.0)}
    if pin := _PIN.search(url):
        options |= {
            "ssl_cert_reqs": "none",
            "ssl_check_hostname": False,
            "redis_connect_func": partial(_check_certificate, pin[1]),
        }
    try:
        result = redis.Redis.from_url(url, **options)
    except ValueError:
        raise UsageError(
            f"{redact(url)!r} is not a Redis URL. Write it as redis://HOST:PORT, or with --keys rediss://HOST:PORT."
        ) from None
    if "protocol" in result.connection_pool.connection_kwargs:
        raise UsageError("Leave `protocol` out of the Redis URL: it changes the shape of Redis's replies.")
    return result


def _check_certificate(pin: str, connection: Any) -> None:
    """Sends the password only to the server that holds the pinned certificate.

    redis-py has no public way to the socket, so pyproject.toml caps its version and a test covers this.
    """
    certificate = connection._sock.getpeercert(True)  # noqa: SLF001
    if hashlib.sha256(certificate).hexdigest() != pin:
        connection.disconnect()
        raise Error(
            "That Redis has another certificate than --keys expects, so the key file is from another `rollmq keygen`. "
            f"Use this fleet's file; or, for a Redis of your own, set {PASSWORD}."
        )
    connection.on_connect()


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        advice = f"Give --keys a key file that has not been revoked, or put the password in {PASSWORD}."
        raise Error(f"Redis refused access: {str(error).rstrip('.')}. {advice}") from None
    except redis.RedisError as error:
        raise RedisDown(str(error).rstrip(".")) from None


def reach(url: str, seconds: float, quiet: float = 1.0) -> None:
    """Returns once Redis answers, so that a run's parts can start in any order."""
    started, told = time.monotonic(), False
    with client(url, timeout=2.0) as connection:
        while True:
            try:
                with translated_errors():
                    connection.ping()
                return
            except RedisDown as error:
                waited = time.monotonic() - started
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise Error(
                        f"Redis at {redact(url)} has a certificate that is not known here. If `rollmq keygen` made it, "
                        f"add --keys; for a Redis of your own, add ?ssl_ca_certs=FILE to the URL. {error}"
                    ) from None
                # One that speaks TLS hangs up on a client that does not.
                hung_up = url.startswith("redis:") and re.search("reset by peer|closed by server", str(error))
                advice = "If it has TLS, write rediss:// and add --keys" if hung_up else "Start redis-server there"
                if waited >= seconds:
                    raise Timeout(
                        f"Cannot reach Redis at {redact(url)}: {error}. {advice}, or correct --redis."
                    ) from None
                if waited >= quiet and not told:
                    log.warning(
                        "Waiting up to %g s for Redis at %s (--connect-timeout). %s", seconds, redact(url), advice
                    )
                    told = True
                time.sleep(0.01 if waited < quiet else 0.2)
