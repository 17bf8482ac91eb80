"""A client's channel: its transport, its token, and its errors."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from env_service.addresses import parse_address, without_localhost
from env_service.credentials import client_credentials, client_token
from env_service.limits import MESSAGE_OPTIONS
from passopt.errors import InputError, ServerError

_TLS = "tls://"
_OPTIONS = (*MESSAGE_OPTIONS, ("grpc.max_reconnect_backoff_ms", 2000))  # so that a restarted server is soon found
_NO_PROXY = ("grpc.enable_http_proxy", 0)  # gRPC would also take https_proxy and http_proxy, which are for the web
_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_HUNG_UP = re.compile(r"failed to connect.*(Socket closed|reset by peer|Broken pipe)")
_TOKEN_HINT = "; set PASSOPT_TOKEN_FILE or PASSOPT_TOKEN, and use tls://HOST:PORT beyond loopback"


class StatusError(ServerError):
    """`status` is the name of the gRPC code, such as UNAVAILABLE or NOT_FOUND."""

    def __init__(self, message: str, status: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.status = status


def _plain_target(address: str) -> tuple[str, bool]:
    """As gRPC takes it, and whether it is on this machine."""
    try:
        parsed = parse_address(address)
    except InputError:  # gRPC has more forms
        return without_localhost(address), False
    return parsed.target, parsed.is_loopback


def _secure_channel(name: str, options: tuple[tuple[str, int], ...]) -> grpc.Channel:
    if os.environ.get("grpc_proxy"):  # noqa: SIM112, as gRPC spells it
        return grpc.secure_channel(name, client_credentials(), options)
    target = without_localhost(name)
    certified = [("grpc.ssl_target_name_override", "localhost")] if target != name else []
    return grpc.secure_channel(target, client_credentials(), (*options, _NO_PROXY, *certified))


class Connection:
    def __init__(self, address: str, keepalive: bool = False) -> None:
        if not address.isprintable():
            raise InputError(f"{address!r} is not an address")
        self._address, token, options = address, client_token(), (*_OPTIONS, *(_KEEPALIVE if keepalive else ()))
        if address.startswith(_TLS):
            self.channel, private = _secure_channel(address.removeprefix(_TLS), options), True
        else:
            target, private = _plain_target(address)
            self.channel = grpc.insecure_channel(target, (*options, _NO_PROXY))
        # A token never crosses a network in the clear.
        self.metadata = (("authorization", f"Bearer {token}"),) if token and private else None

    def _explained(self, status: str, details: str) -> str:
        if status != "UNAVAILABLE":
            return f"the server at {self._address}: {details}{_TOKEN_HINT if status == 'UNAUTHENTICATED' else ''}"
        if self._address.startswith(_TLS) and any(word in details.lower() for word in ("handshake", "verif")):
            return f"TLS to {self._address} failed: it must serve TLS, under that name, as PASSOPT_TLS_CA certifies"
        if not self._address.startswith(_TLS) and _HUNG_UP.search(details):
            return f"no server answers at {self._address} in the clear: if it serves TLS, use {_TLS}HOST:PORT"
        return f"no server answers at {self._address}"

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Any status but OK becomes a StatusError."""
        try:
            yield
        except grpc.RpcError as error:
            raise StatusError(self._explained(error.code().name, error.details() or ""), error.code().name) from error
        except ValueError as error:
            raise StatusError(f"the connection to {self._address} is closed", "CANCELLED") from error
