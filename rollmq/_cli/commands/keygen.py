"""`rollmq keygen`: writes a fleet's key files, or changes which workers they admit."""

import re
from collections.abc import Sequence
from pathlib import Path

from rollmq.brokers.security.certificates import server_files
from rollmq.brokers.security.key_generation import amended_key_files, new_key_files, shares_a_hash
from rollmq.learner.storage.file_io import replace_file
from rollmq.schemas.errors import Error, UsageError


def keygen(
    folder: Path, add: list[str], revoke: list[str], upgrade: bool = False, hosts: Sequence[str] = ()
) -> list[str]:
    """Makes a new set, or changes which workers one admits. Returns what to tell the user."""
    for name in (*add, *revoke):
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) or name in ("broker", "learner", "default"):
            raise UsageError(
                f"{name!r} cannot name a worker's key. Use a-z, digits, - and _, and not broker, learner or default."
            )
    folder, new = folder.expanduser(), not (folder.expanduser() / "broker.key").exists()
    if new and (add or revoke or upgrade):
        raise UsageError(f"{folder} holds no keys to change. Name the set's folder, or make one without these flags.")
    amends = add or revoke or upgrade
    if not (new or amends or hosts):
        raise UsageError(f"{folder} already holds keys. Change them with --add or --revoke, or name a new folder.")
    try:
        files = new_key_files() if new else amended_key_files(folder, add, revoke, upgrade) if amends else {}
        files |= server_files(hosts) if new or hosts else {}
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
    if not (new or amends):
        advice = "Give server.pem to a server as --tls-cert, and server.crt to its callers."
    elif shares_a_hash(files["redis.conf"]):
        advice += " In this set a worker's key can still report in another's name. End that with --upgrade."
    return [*(f"Wrote {folder / name}" for name in sorted(files)), advice]
