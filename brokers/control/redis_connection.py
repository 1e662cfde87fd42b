"""A connection to Redis that is made anew after any failure, and whose errors are ours."""

import logging
import re
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import redis
from redis.exceptions import AuthenticationError, MovedError, NoPermissionError, ReadOnlyError, RedisClusterException

from rollmq.brokers.control.redis_url import SENTINEL_PASSWORD, client, redact
from rollmq.brokers.security.credentials import PASSWORD
from rollmq.schemas.errors import Error, Timeout, UsageError

log = logging.getLogger("rollmq")

_FAILURES = redis.RedisError, RedisClusterException


class RedisDown(Error):
    """Redis did not serve this time; the caller may try again."""

    advice = "Start redis-server there"  # for a part that has never reached it


class RedisRefusal(RedisDown):
    """It answered, and said why it does not serve."""


class _NoPrimary(RedisDown):
    advice = "Check that name and the Sentinels' addresses"


class _NoHashSlots(RedisDown):
    advice = "Finish setting the cluster up"


class Connection:
    def __init__(self, url: str, timeout: float = 5.0) -> None:
        self._url, self._timeout = url, timeout
        self._client: Any = None

    @contextmanager
    def use(self) -> Iterator[Any]:
        """After a failover, only a new connection follows the name, the Sentinels or the cluster to the primary."""
        try:
            self._client = self._client or client(self._url, self._timeout)
            yield self._client
        except _FAILURES as error:
            self.close()
            raise _translated(error) from None
        except IndexError as error:
            # redis-py takes the first of a cluster's primaries without checking that there is one.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals["__name__"] != "redis.cluster":
                raise
            self.close()
            raise _NoHashSlots("The cluster's nodes have no hash slots") from None

    def close(self) -> None:
        """It can be used again."""
        if (old := self._client) is not None:
            self._client = None
            with suppress(*_FAILURES):
                old.close()


def _translated(error: BaseException) -> Error:
    if isinstance(error, RedisClusterException) and error.__cause__:
        error = error.__cause__
    text = str(error).rstrip(".")
    if isinstance(error, AuthenticationError | NoPermissionError):
        advice = f"Give --keys a key file that has not been revoked, or put the password in {PASSWORD}."
        return Error(f"Redis refused access: {text}. {advice}")
    if "No master found" in text and "Authentication" in text:
        return Error(f"The Sentinels refused access. Put their password in {SENTINEL_PASSWORD}, if they have one.")
    if missing := re.match(r"No master found for (.*?)(?: : (.*))?$", text, re.DOTALL):
        return _NoPrimary(f"No Sentinel names a working primary called {missing[1]}{_sentinel_faults(missing[2])}")
    if isinstance(error, MovedError) or text.startswith("MOVED "):
        return UsageError("That Redis is in cluster mode. Begin its URL with redis+cluster:// or rediss+cluster://.")
    if "Cluster mode is not enabled" in text:
        return UsageError("That Redis is not in cluster mode. Leave +cluster out of its URL.")
    if unknown := re.match(r"unknown command ['`](\w+)", text):
        return Error(
            f"That Redis lacks the command {unknown[1].upper()}, which rollmq needs. Enable it, or use another Redis. "
            "If the address is a Sentinel's, write redis+sentinel://HOST:PORT/NAME."
        )
    if "maxmemory" in text:
        return RedisRefusal("Redis is out of memory, and refuses to write. Free some, or raise its maxmemory")
    if isinstance(error, ReadOnlyError) or "READONLY" in text:
        return RedisRefusal(
            "Redis is a read-only replica there. Unless it is failing over, name the primary in --redis"
        )
    return RedisDown(text)


def _sentinel_faults(listed: str | None) -> str:
    """redis-py puts the repr of a whole client before each Sentinel's error."""
    faults = [entry.rpartition(")> - ")[2].rstrip(".") for entry in listed.split(", <redis.")] if listed else []
    faults = ["a server at one of the addresses is no Sentinel" if "unknown command" in f else f for f in faults]
    return f" ({'; '.join(dict.fromkeys(faults))})" if faults else ""


def _advice(url: str, error: RedisDown) -> str:
    # A server that speaks TLS hangs up on a client that does not, and one that does not leaves a handshake unanswered.
    if not url.startswith("rediss") and re.search("reset by peer|closed by server", str(error)):
        return "If it has TLS, write rediss:// and add --keys"
    if url.startswith("rediss") and re.search("Timeout connecting|WRONG_VERSION_NUMBER", str(error)):
        return "See that it is up and that no firewall is in the way. If it runs without TLS, write redis://"
    return error.advice


def reach(url: str, seconds: float, private: bool = False) -> None:
    """Returns once Redis answers, so that a run's parts can start in any order. The run starts a `private` one."""
    started, told = time.monotonic(), False
    quiet = 5.0 if private else 1.0  # seconds without a warning
    name = "this run's own Redis" if private else f"Redis at {redact(url)}"
    with closing(Connection(url, timeout=2.0)) as connection:
        while True:
            try:
                with connection.use() as server:
                    server.ping()
                return
            except RedisDown as error:
                waited = time.monotonic() - started
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise Error(
                        f"Redis at {redact(url)} has a certificate that is not known here. If `rollmq keygen` made it, "
                        f"add --keys; for a Redis of your own, add ?ssl_ca_certs=FILE to the URL. {error}"
                    ) from None
                advice = "It is still starting, so the machine may be overloaded" if private else _advice(url, error)
                if waited >= seconds:
                    otherwise = ". Raise --connect-timeout" if private else ", or correct --redis"
                    raise Timeout(f"Cannot reach {name}: {error}. {advice}{otherwise}.") from None
                if waited >= quiet and not told:
                    log.warning("Waiting up to %g s for %s (--connect-timeout). %s", seconds, name, advice)
                    told = True
                time.sleep(0.01 if waited < quiet else 0.2)
