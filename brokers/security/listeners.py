"""TCP addresses, and the ports that programs other than rollmq's own connect to."""

import ipaddress
import os
import socket

from rollmq.schemas.errors import Error, UsageError

TOKEN = "ROLLMQ_TOKEN"


def token() -> str:
    """From the environment, because a command line is public and settings are stored."""
    return os.environ.get(TOKEN, "")


def parse_address(address: str, what: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"{what} takes HOST:PORT, such as 127.0.0.1:5555, not {address!r}.")
    return host.strip("[]"), int(port)


def check_exposure(address: str, flag: str, insecure: bool = False, token_in_clear: bool = False) -> None:
    """A port may face the network if there is a token, and callers need not send that unencrypted."""
    host, _ = parse_address(address, flag)
    if insecure or (token() and not token_in_clear) or is_loopback(host, flag):
        return
    if not token():
        raise UsageError(f"{flag} {address} faces the network. Set the environment variable {TOKEN} to a secret.")
    raise UsageError(
        f"{flag} {address} faces the network, and callers would send the token unencrypted. Add --tls-cert FILE, "
        "such as the server.pem of `rollmq keygen DIR`. Behind a TLS proxy, or on a trusted network, add --insecure."
    )


def open_listener(address: str, flag: str, guarded: bool = True, token_in_clear: bool = False) -> socket.socket:
    """A listening socket. A `guarded` one must pass `check_exposure`."""
    check_exposure(address, flag, not guarded, token_in_clear)
    host, port = parse_address(address, flag)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Error(f"Cannot listen on {address}: {cause_of(error)}. Choose another {flag}.") from None


def cause_of(error: OSError) -> str:
    """The system's own words, without the address that `create_server` adds to them."""
    return (error.strerror or str(error)).partition(" (while attempting")[0]


def is_loopback_ip(host: str) -> bool:
    """By its text alone, so a host's name never counts."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_loopback(host: str, flag: str) -> bool:
    """It looks a name up on this machine."""
    try:
        return all(is_loopback_ip(str(found[4][0])) for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        raise UsageError(f"{flag} names the host {host!r}, which is unknown. Use an address of this machine.") from None


def address_of(listener: socket.socket) -> str:
    return format_address(*listener.getsockname()[:2])


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
