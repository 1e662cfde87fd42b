"""TLS for the ports that other programs connect to: the gateway's, the dashboard's and that of `rollmq serve`."""

import hashlib
import re
import socket
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from rollmq.brokers.security.listeners import address_of, open_listener, parse_address
from rollmq.schemas.errors import UsageError

SCHEME = "tls://"
MAX_FILE_BYTES = 1 << 20


class Certificate(NamedTuple):
    """The absolute paths of two PEM files, which may be the same."""

    chain: str
    key: str


def find_certificate(chain: str | None, key: str | None) -> Certificate | None:
    """From --tls-cert and --tls-key, after checking that they work."""
    if key and not chain:
        raise UsageError("--tls-key needs the certificate that it belongs to. Add --tls-cert FILE.")
    if not chain:
        return None
    found = Certificate(*(str(Path(path).expanduser().absolute()) for path in (chain, key or chain)))
    server_context(*found)
    return found


def server_context(chain: str, key: str) -> ssl.SSLContext:
    def no_password() -> str:
        raise UsageError(f"The key in {key} has a password. Remove it with `openssl pkey -in {key} -out NEW_FILE`.")

    fingerprint(chain)
    if b"PRIVATE KEY-----" not in _read(key):
        raise UsageError(f"{key} holds no private key in PEM form. Name the file that does with --tls-key.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(chain, key, no_password)
    except ssl.SSLError as error:
        raise UsageError(
            f"Cannot use the certificate in {chain} with the key in {key} ({error.reason or 'they are damaged'}). "
            "Give a certificate and its own key, or make both with `rollmq keygen DIR`."
        ) from None
    return context


def fingerprint(chain: str) -> str:
    """The SHA-256 of the file's first certificate."""
    found = re.search(rb"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----", _read(chain))
    try:
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(found[0].decode() if found else "")).hexdigest()
    except ValueError:
        raise UsageError(
            f"{chain} holds no certificate in PEM form. `rollmq keygen DIR` makes DIR/server.pem."
        ) from None


def _read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --tls-cert and --tls-key.") from None


class HttpPort(NamedTuple):
    listener: socket.socket
    url: str
    tls_options: dict[str, Any]  # for uvicorn's Config


def open_http_port(address: str, chain: str | None, key: str | None, insecure: bool) -> HttpPort:
    """Callers of HTTP send the token itself, so a port that faces the network needs TLS too."""
    found = find_certificate(chain, key)
    listener = open_listener(address, "--listen", guarded=not insecure, token_in_clear=not found)
    if not found:
        return HttpPort(listener, f"http://{address_of(listener)}", {})
    options = {"ssl_certfile": found.chain, "ssl_keyfile": found.key, "ssl_ciphers": "ECDHE+AESGCM:ECDHE+CHACHA20"}
    return HttpPort(listener, f"https://{address_of(listener)}", options)


def client_address(address: str, certificate: Certificate | None) -> str:
    """What a client of a gateway is to be given."""
    return f"{SCHEME}{address}#{fingerprint(certificate.chain)}" if certificate else address


class ClientTarget(NamedTuple):
    host: str
    port: int
    context: ssl.SSLContext | None
    fingerprint: str  # of the only certificate to accept, if there is one


def client_target(address: str) -> ClientTarget:
    if not str(address).startswith(SCHEME):
        return ClientTarget(*parse_address(address, "The address"), None, "")
    place, pinned, digits = address.removeprefix(SCHEME).partition("#")
    if not pinned:
        return ClientTarget(*parse_address(place, "The address"), ssl.create_default_context(), "")
    if not re.fullmatch(r"[0-9a-f]{64}", digits := digits.lower().replace(":", "")):
        raise UsageError("After # an address has the 64 hexadecimal digits of a SHA-256. Copy it from the run's log.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the fingerprint is checked in their place
    return ClientTarget(*parse_address(place, "The address"), context, digits)
