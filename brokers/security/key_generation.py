"""Makes a fleet's keys: a file for each role, and a Redis configuration that admits only those."""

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

from rollmq.brokers.security import credentials
from rollmq.brokers.security.credentials import FORMAT, Credentials, Role
from rollmq.schemas.errors import UsageError

_REPORTING = "+hello +ping +select +eval +exists +hset +pexpire"
# The user reports to a hash of its own, and can add to the list of senders, but take nobody off it.
_OWN_HASH = "~rollmq:{*}:reports:NAME (~rollmq:{*}:senders +sadd)"
_SHARED_HASH = "~rollmq:{*}:reports"  # which all users have in a set from the first release

# Only a learner can write orders and policies, only it and workers can read them, and only it can read reports.
RIGHTS = {
    "learner": f"~rollmq:* {_REPORTING} +get +xread +mget +set +del +scan +pttl +hvals +xadd +sadd +smembers",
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


def new_key_files() -> dict[str, str]:
    """The text of each file, by its name."""
    pem, fingerprint = _certificate()
    broker = _new_credentials("broker", "broker", "", fingerprint)
    learner, worker = (_new_credentials(role, role, broker.public, fingerprint) for role in ("learner", "worker"))
    broker = replace(broker, broker=broker.public, learners={"learner": learner.public})
    roles = replace(broker, workers={"worker": worker.public}), learner, worker
    files = {f"{one.name}.key": _encode(one) for one in roles}
    return files | {"redis.pem": pem, "redis.conf": REDIS_CONF + "".join(map(_redis_user, roles)), ".gitignore": "*\n"}


def amended_key_files(folder: Path, add: list[str], revoke: list[str], upgrade: bool = False) -> dict[str, str]:
    """The files that change when workers' keys are added to a set or revoked, or when its rights are upgraded."""
    files, broker = {"redis.conf": (folder / "redis.conf").read_text()}, credentials.read(folder, "broker")
    workers = dict(broker.workers)
    if upgrade:
        files["redis.conf"] = _upgraded(files["redis.conf"], broker)
    shared = shares_a_hash(files["redis.conf"])
    for name in revoke:
        if not workers.pop(name, None):
            raise UsageError(f"No worker's key is called {name!r}. There are: {', '.join(workers) or 'none'}.")
        files["redis.conf"] = re.sub(rf"(?m)^user {name} .*\n?", "", files["redis.conf"])
    for name in add:
        if name in broker.workers or name in workers:
            raise UsageError(f"A worker's key is already called {name!r}. Choose another name, or revoke it first.")
        keys = _new_credentials("worker", name, broker.public, broker.redis_certificate)
        workers[name], files[f"{name}.key"] = keys.public, _encode(keys)
        files["redis.conf"] = files["redis.conf"].rstrip("\n") + "\n" + _redis_user(keys, shared)
    return files | {"broker.key": _encode(replace(broker, workers=workers))}


def shares_a_hash(conf: str) -> bool:
    """Whether this redis.conf lets its users report in each other's names."""
    return any(_SHARED_HASH in line.split() for line in conf.splitlines() if line.startswith("user "))


def _upgraded(conf: str, broker: Credentials) -> str:
    """Each user keeps its password, so no key file changes."""
    roles = dict.fromkeys(broker.workers, "worker") | dict.fromkeys(broker.learners, "learner") | {"broker": "broker"}
    for name, role in roles.items():
        conf = re.sub(rf"(?m)^(user {name} (?:on|off) #\w+) .*", rf"\1 {_rights(role, name, shared=False)}", conf)
    if shares_a_hash(conf):
        raise UsageError(f"redis.conf has a user that keygen did not write, with the right {_SHARED_HASH}. Remove it.")
    return conf


def _new_credentials(role: Role, name: str, broker: str, fingerprint: str) -> Credentials:
    public, secret = (key.decode() for key in zmq.curve_keypair())
    return Credentials(FORMAT, role, name, public, secret, broker, secrets.token_hex(32), fingerprint)


def _redis_user(keys: Credentials, shared: bool = False) -> str:
    password = hashlib.sha256(keys.redis_password.encode()).hexdigest()
    return f"user {keys.name} on #{password} {_rights(keys.role, keys.name, shared)}\n"


def _rights(role: str, name: str, shared: bool) -> str:
    if role == "learner":
        return RIGHTS[role]
    return f"{RIGHTS[role]} {_SHARED_HASH if shared else _OWN_HASH.replace('NAME', name)}"


def _encode(keys: Credentials) -> str:
    return msgspec.json.format(msgspec.json.encode(keys)).decode() + "\n"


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
