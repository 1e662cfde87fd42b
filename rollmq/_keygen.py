"""`rollmq keygen`: a key file for each role, and a Redis configuration that admits just those."""

import datetime
import hashlib
import re
import secrets
from pathlib import Path

import msgspec
import zmq
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec.structs import replace

from rollmq.brokers import credentials
from rollmq.brokers.credentials import FORMAT, Credentials, Role
from rollmq.learner.files import replace_file
from rollmq.schemas.errors import Error, UsageError

_REPORTING = "~rollmq:{*}:reports +hello +ping +select +eval +exists +hset +pexpire"
# Only a learner can write orders and policies, and only it and workers can read them.
RIGHTS = {
    "learner": f"~rollmq:* {_REPORTING} +get +xread +mget +set +del +scan +pttl +hvals +xadd",
    "worker": f"%R~rollmq:* {_REPORTING} +get +xread",
    "broker": f"%R~rollmq:{{*}}:learner {_REPORTING}",
}
REDIS_CONF = """\
# Start it with: redis-server DIR/redis.conf --dir DIR
port 0
tls-port 6379
tls-cert-file redis.pem
tls-key-file redis.pem
tls-auth-clients no
protected-mode no
save ""
maxclients 30000
user default off resetpass
"""


def keygen(folder: Path, add: list[str], revoke: list[str]) -> list[str]:
    """Makes a new set, or changes which workers one admits. Returns what to tell the user."""
    for name in (*add, *revoke):
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) or name in ("broker", "learner", "default"):
            raise UsageError(
                f"{name!r} cannot name a worker's key. Use a-z, digits, - and _, and not broker, learner or default."
            )
    folder, new = folder.expanduser(), not (folder.expanduser() / "broker.key").exists()
    if new and (add or revoke):
        raise UsageError(f"{folder} holds no keys to change. Name the set's folder, or make one without these flags.")
    if not new and not add and not revoke:
        raise UsageError(f"{folder} already holds keys. Change them with --add or --revoke, or name a new folder.")
    try:
        files = _new_set() if new else _amended(folder, add, revoke)
        for name in files.keys() - (set() if new else {"broker.key", "redis.conf"}):
            if (folder / name).exists():
                raise UsageError(f"{folder / name} would be overwritten. Move it away, or name another folder.")
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for name, text in files.items():
            replace_file(folder / name, text.encode(), private=True)
        for name in revoke:
            (folder / f"{name}.key").unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"Cannot use {error.filename or folder}: {error.strerror}.") from None
    advice = "Give each machine only its role's file, as --keys FILE." if new else "Restart the brokers and Redis."
    return [*(f"Wrote {folder / name}" for name in sorted(files)), advice]


def _new_set() -> dict[str, str]:
    pem, fingerprint = _certificate()
    broker = _member("broker", "broker", "", fingerprint)
    learner, worker = (_member(role, role, broker.public, fingerprint) for role in ("learner", "worker"))
    broker = replace(broker, broker=broker.public, learners={"learner": learner.public})
    members = replace(broker, workers={"worker": worker.public}), learner, worker
    files = {f"{one.name}.key": _encode(one) for one in members}
    return files | {"redis.pem": pem, "redis.conf": REDIS_CONF + "".join(map(_user, members)), ".gitignore": "*\n"}


def _amended(folder: Path, add: list[str], revoke: list[str]) -> dict[str, str]:
    files, broker = {"redis.conf": (folder / "redis.conf").read_text()}, credentials.read(folder, "broker")
    workers = dict(broker.workers)
    for name in revoke:
        if not workers.pop(name, None):
            raise UsageError(f"No worker's key is called {name!r}. There are: {', '.join(workers) or 'none'}.")
        files["redis.conf"] = re.sub(rf"(?m)^user {name} .*\n?", "", files["redis.conf"])
    for name in add:
        if name in broker.workers or name in workers:
            raise UsageError(f"A worker's key is already called {name!r}. Choose another name, or revoke it first.")
        member = _member("worker", name, broker.public, broker.redis_certificate)
        workers[name], files[f"{name}.key"] = member.public, _encode(member)
        files["redis.conf"] = files["redis.conf"].rstrip("\n") + "\n" + _user(member)
    return files | {"broker.key": _encode(replace(broker, workers=workers))}


def _member(role: Role, name: str, broker: str, fingerprint: str) -> Credentials:
    public, secret = (key.decode() for key in zmq.curve_keypair())
    return Credentials(FORMAT, role, name, public, secret, broker, secrets.token_hex(32), fingerprint)


def _user(member: Credentials) -> str:
    return (
        f"user {member.name} on #{hashlib.sha256(member.redis_password.encode()).hexdigest()} {RIGHTS[member.role]}\n"
    )


def _encode(member: Credentials) -> str:
    return msgspec.json.format(msgspec.json.encode(member)).decode() + "\n"


def _certificate() -> tuple[str, str]:
    """Clients know it by its hash, so it names no host, and Redis may run wherever a scheduler puts it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "rollmq")])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now, now + datetime.timedelta(36500)
    )
    certificate, pem = builder.sign(key, hashes.SHA256()), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(pem) + secret).decode(), certificate.fingerprint(hashes.SHA256()).hex()
