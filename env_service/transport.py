"""How a client and a server reach each other: the address, the token and the TLS files."""

import base64
import codecs
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import grpc

from passopt.errors import InputError
from passopt.storage import read_bytes

_UNIX = "unix:"
_LOCALHOST = re.compile(r"^(dns:/*)?localhost\.?(?=:\d+$|$)", re.IGNORECASE)
_LARGEST_FILE = 4 << 20
_TOKEN = re.compile(rb"[!-~]{1,1024}")
_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}(.*?){ssl.PEM_FOOTER}".encode(), re.DOTALL)
# gRPC's TLS library offers no signature scheme for any other kind of key. These are the identifiers of each, in DER.
_USABLE_KEYS = {
    "RSA": bytes.fromhex("06092a864886f70d010101"),
    "P-256": bytes.fromhex("06072a8648ce3d020106082a8648ce3d030107"),
    "P-384": bytes.fromhex("06072a8648ce3d020106052b81040022"),
}


def without_localhost(address: str) -> str:
    """Spell localhost as 127.0.0.1. As a name it is two addresses, and another server may have the other."""
    return _LOCALHOST.sub("127.0.0.1", address)


@dataclass(frozen=True)
class TcpAddress:
    """An address of the form HOST:PORT. `target` spells it for gRPC."""

    host: str  # an IPv6 address keeps its brackets
    port: int

    @classmethod
    def parse(cls, text: str) -> "TcpAddress":
        host, _, port = without_localhost(text).rpartition(":")
        if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 1 << 16):
            raise InputError(f"{text!r} is not HOST:PORT")
        return cls(host, int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    @property
    def target(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class UnixSocket:
    """An address of the form unix:PATH. `target` spells it for gRPC, which reads it as a URI."""

    path: Path
    is_loopback = True

    @property
    def target(self) -> str:
        return _UNIX + quote(os.fsencode(self.path))

    def __str__(self) -> str:
        return f"{_UNIX}{self.path}"


ServerAddress = TcpAddress | UnixSocket


def parse_address(text: str) -> ServerAddress:
    if text.startswith(_UNIX) and (path := text.removeprefix(_UNIX).removeprefix("//")):
        return UnixSocket(Path(path))
    return TcpAddress.parse(text)


def _read(path: Path) -> bytes:
    return read_bytes(path, _LARGEST_FILE).removeprefix(codecs.BOM_UTF8)


def _checked_token(content: bytes, origin: object) -> str:
    if not _TOKEN.fullmatch(content.strip()):
        raise InputError(f"{origin} does not hold a token: one word of ASCII, of at most 1,024 characters")
    return content.strip().decode()


def read_token(path: Path) -> str:
    return _checked_token(_read(path), path)


def client_token() -> str | None:
    if path := os.environ.get("PASSOPT_TOKEN_FILE"):
        return read_token(Path(path))
    token = os.environ.get("PASSOPT_TOKEN")
    return _checked_token(os.fsencode(token), "PASSOPT_TOKEN") if token else None


def server_credentials(certificate: Path, key: Path) -> grpc.ServerCredentials:
    pair = _read(key), _read(certificate)
    try:  # gRPC would say no more than that it cannot bind
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise InputError(f"{certificate} and {key} are not a PEM certificate and its unencrypted key") from error
    own = _CERTIFICATE.search(pair[1])
    if not (own and any(kind in base64.b64decode(own[1]) for kind in _USABLE_KEYS.values())):
        raise InputError(f"gRPC cannot use the kind of key in {certificate}: choose from {', '.join(_USABLE_KEYS)}")
    return grpc.ssl_server_credentials([pair])


def client_credentials() -> grpc.ChannelCredentials:
    """Return credentials that trust the certificates in PASSOPT_TLS_CA, or else the public authorities."""
    if not (path := os.environ.get("PASSOPT_TLS_CA")):
        return grpc.ssl_channel_credentials()
    if ssl.PEM_HEADER.encode() not in (roots := _read(Path(path))):
        raise InputError(f"{path}, which PASSOPT_TLS_CA names, is not a PEM certificate")
    return grpc.ssl_channel_credentials(roots)
