"""Where a server listens: HOST:PORT, or unix:PATH."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from passopt.errors import InputError

_UNIX = "unix:"
_LOCALHOST = re.compile(r"^(dns:/*)?localhost\.?(?=:\d+$|$)", re.IGNORECASE)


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
