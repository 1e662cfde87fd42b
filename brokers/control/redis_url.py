"""From a URL to a client: of one server, of the primary that Sentinels name, or of a cluster."""

import hashlib
import os
import re
from functools import partial
from typing import Any
from urllib.parse import unquote

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.retry import Retry

from rollmq.brokers.security.credentials import PASSWORD
from rollmq.brokers.security.listeners import parse_address
from rollmq.brokers.system import refuse_on_windows
from rollmq.schemas.errors import Error, UsageError

SENTINEL_PASSWORD = "ROLLMQ_SENTINEL_PASSWORD"
_PIN = re.compile(r"#([0-9a-f]{64})$")
_SEVERAL_HOSTS = re.compile(r"(rediss?)\+(sentinel|cluster)://([^/]*@)?([^/?]*)/?([^?]*)(\?.*)?")


def redact(url: str) -> str:
    return re.sub(r"(?<=password=)[^&]*", "***", re.sub(r"^([\w+]+://)?.*@", r"\1***@", _PIN.sub("", url)))


def client(url: str, timeout: float = 5.0) -> Any:
    """A client that never retries by itself. It connects at its first command, or at once if it is a cluster's."""
    options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": min(timeout, 2.0)}
    if re.search(r"[?&]protocol=", url):
        raise UsageError("Leave `protocol` out of the Redis URL: it changes the shape of Redis's replies.")
    if url.startswith("unix:"):
        refuse_on_windows("Redis on a Unix socket", "Write the URL as redis://HOST:PORT.")
    if pin := _PIN.search(url):
        options |= {
            "ssl_cert_reqs": "none",
            "ssl_check_hostname": False,
            "redis_connect_func": partial(_check_certificate, pin[1]),
        }
    try:
        if parts := _SEVERAL_HOSTS.fullmatch(url):
            return _of_several_hosts(*parts.groups(""), options=options)
        return redis.Redis.from_url(url, **options)
    except ValueError:
        raise UsageError(
            f"{redact(url)!r} is not a Redis URL. Write it as redis://HOST:PORT, or with --keys rediss://HOST:PORT. "
            "For Sentinel or a cluster, see docs/how-to/fleets/managed-redis.md."
        ) from None


def _of_several_hosts(*parts: str, options: dict[str, Any]) -> Any:
    scheme, kind, login, hosts, path, query = parts
    addresses = [parse_address(host, f"Each host of a {scheme}+{kind} URL") for host in hosts.split(",")]
    primary, _, database = path.partition("/")
    if bool(primary) != (kind == "sentinel") or not (database.isdecimal() or not database):
        raise UsageError(
            f"Write the Redis URL as {scheme}+sentinel://HOST:PORT,HOST:PORT/NAME, with the name under which the "
            f"Sentinels know the primary, or as {scheme}+cluster://HOST:PORT,HOST:PORT."
        )
    options = options | parse_url(f"redis://{login}/{database}{query}") | {"retry": Retry(NoBackoff(), 0)}
    options |= {"ssl": True} if scheme == "rediss" else {}
    if kind == "cluster":
        nodes = [ClusterNode(*address) for address in addresses]
        return redis.RedisCluster(startup_nodes=nodes, require_full_coverage=False, **options)
    of_sentinels = {key: value for key, value in options.items() if key not in ("username", "password", "db")}
    of_sentinels["password"] = os.environ.get(SENTINEL_PASSWORD) or None
    return redis.Sentinel(addresses, sentinel_kwargs=of_sentinels, **options).master_for(unquote(primary))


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
