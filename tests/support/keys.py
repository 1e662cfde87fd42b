"""The key files of `rollmq keygen`."""

import contextlib
import json

from rollmq.brokers.control.redis_connection import reach
from rollmq.brokers.security import credentials
from support.network.hosts import running
from support.processes import free_port


@contextlib.contextmanager
def locked_redis(keys, port=None):
    """The URL of a Redis that runs on the configuration from `rollmq keygen`."""
    port, options = port or free_port(), ("--bind", "127.0.0.1", "--loglevel", "warning")
    url = f"rediss://127.0.0.1:{port}"
    with running("redis-server", keys / "redis.conf", "--dir", keys, "--tls-port", port, *options):
        reach(credentials.login(url, credentials.read(keys, "learner")), 20, private=True)
        yield url


def secrets_in(folder):
    fields = [json.loads(file.read_text()) for file in folder.glob("*.key")]
    return [one[name] for one in fields for name in ("secret", "redis_password")]
