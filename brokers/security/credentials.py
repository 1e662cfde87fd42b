"""A key file: all that one part of a fleet needs to prove itself to brokers and to Redis, and to know them."""

import os
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Meta, Struct

from rollmq.schemas.errors import UsageError

FORMAT = 1
MAX_BYTES = 4 << 20
PASSWORD = "ROLLMQ_REDIS_PASSWORD"

Role = Literal["broker", "learner", "worker"]
Key = Annotated[str, Meta(pattern=r"\A[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z")]  # Z85


class Credentials(Struct, frozen=True, omit_defaults=True):
    format: int
    role: Role
    name: str  # also its user in Redis
    public: Key
    secret: Key
    broker: Key
    redis_password: str
    redis_certificate: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]  # its SHA-256
    learners: dict[str, Key] = {}  # a broker's allow-lists
    workers: dict[str, Key] = {}

    def __repr__(self) -> str:
        return f"<the keys of {self.name}>"


def read(path: str | Path, role: Role) -> Credentials:
    """From a file, or from the role's file in a folder. No message quotes what is in it."""
    file = Path(path).expanduser()
    file = file / f"{role}.key" if file.is_dir() else file
    try:
        with file.open("rb") as stream:
            fields = msgspec.json.decode(stream.read(MAX_BYTES).decode("utf-8-sig"), type=dict)
        if fields["format"] > FORMAT:
            raise UsageError(f"{file} has a newer format than this rollmq reads. Upgrade it.")
        found = msgspec.convert(fields, Credentials)
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Make keys with `rollmq keygen DIR`.") from None
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{file} is not a key file. Copy it again, unchanged, from `rollmq keygen`.") from None
    if found.role != role:
        raise UsageError(f"{file} holds a {found.role}'s keys, and this needs a {role}'s, such as {role}.key.")
    return found


def login(url: str, keys: Credentials | None) -> str:
    """The URL with the secrets that must not be on a command line. After `#` comes the certificate to expect."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return url  # the client says what is wrong with it
    if parts.password or "password=" in parts.query or "://" not in url:
        return url
    user, _, place = parts.netloc.rpartition("@")
    rest = url.partition("://")[2][len(parts.netloc) :]
    if password := os.environ.get(PASSWORD):
        return f"{parts.scheme}://{user.rstrip(':')}:{quote(password, safe='')}@{place}{rest}"
    if keys and parts.scheme == "rediss":
        return f"rediss://{keys.name}:{keys.redis_password}@{place}{rest}#{keys.redis_certificate}"
    return url
