"""The token and the TLS files, as a server and a client read them."""

import base64
import codecs
import os
import re
import ssl
from pathlib import Path

import grpc

from passopt.errors import InputError
from passopt.storage import read_bytes

_LARGEST_FILE = 4 << 20
_TOKEN = re.compile(rb"[!-~]{1,1024}")
_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}(.*?){ssl.PEM_FOOTER}".encode(), re.DOTALL)
# gRPC's TLS library offers no signature scheme for any other kind of key. These are the identifiers of each, in DER.
_USABLE_KEYS = {
    "RSA": bytes.fromhex("06092a864886f70d010101"),
    "P-256": bytes.fromhex("06072a8648ce3d020106082a8648ce3d030107"),
    "P-384": bytes.fromhex("06072a8648ce3d020106052b81040022"),
}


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
