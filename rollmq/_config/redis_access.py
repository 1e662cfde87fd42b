"""From the settings `redis` and `keys` to what a role needs to log in."""

from rollmq.brokers.security import credentials
from rollmq.brokers.security.credentials import Credentials, Role
from rollmq.schemas.errors import UsageError
from rollmq.schemas.settings import ConnectionSettings


def redis_access(settings: ConnectionSettings, role: Role) -> tuple[str, Credentials | None]:
    if not settings.redis:
        raise UsageError("Say where the run meets, with --redis redis://HOST:PORT.")
    keys = credentials.read(settings.keys, role) if settings.keys else None
    return credentials.login(settings.redis, keys), keys
