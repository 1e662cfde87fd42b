"""Makes the certificate for the gateway, the dashboard and `rollmq serve`."""

import datetime
import ipaddress
import re
import socket
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rollmq.schemas.errors import UsageError

VALID_DAYS = 825  # Apple's systems trust none that lasts longer
_HOST = r"(\*\.)?[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*"


def server_files(hosts: Sequence[str] = ()) -> dict[str, str]:
    """server.pem has the key and a self-signed certificate. server.crt has only that, for callers to trust."""
    own = [name for name in [socket.gethostname()] if re.fullmatch(_HOST, name)]
    names = [_name(host) for host in dict.fromkeys([*(hosts or own), "localhost", "127.0.0.1", "::1"])]
    key = ec.generate_private_key(ec.SECP256R1())
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(1)  # a caller's clock may be behind
    serial = x509.random_serial_number()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"rollmq server {serial % 16**8:08x}")])
    certificate = (
        x509.CertificateBuilder(
            subject, subject, key.public_key(), serial, start, start + datetime.timedelta(VALID_DAYS)
        )
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    public = certificate.public_bytes(pem).decode()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
    return {"server.pem": public + secret, "server.crt": public}


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(_HOST, host):
            raise UsageError(
                f"--host takes a host's name in ASCII or an IP address, without a port: {host!r}."
            ) from None
        return x509.DNSName(host)
