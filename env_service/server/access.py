"""Who may see the corpus's code: a caller who has the token, or who runs as the server's own user."""

import ipaddress
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import unquote

from env_service.server.monitoring import LOG
from env_service.transport import ServerAddress, TcpAddress, UnixSocket
from passopt.errors import PassoptError

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
# The interceptor sets it for each call. It is a function, since the answer takes time and few calls need it.
MAY_SEE_CODE: ContextVar[Callable[[], bool]] = ContextVar("may_see_code", default=lambda: False)


def may_see_code() -> bool:
    """Return whether the call in progress may have the corpus's IR and source."""
    return MAY_SEE_CODE.get()()


@contextmanager
def code_kept_private() -> Iterator[None]:
    """Keep the text of an error, which may quote the corpus, from a caller who may not see it."""
    try:
        yield
    except PassoptError as error:
        if may_see_code():
            raise
        LOG.warning("notice", extra={"text": str(error)})
        raise PassoptError("the server's corpus gives no such episode: its log has the reason") from None


def _as_listed(address: bytes, port: int) -> str:
    words = (int.from_bytes(address[at : at + 4], sys.byteorder) for at in range(0, len(address), 4))
    return f"{''.join(f'{word:08X}' for word in words)}:{port:04X}"


def _owners(endpoint: TcpAddress) -> set[int]:
    """Return the users who hold a TCP socket at this endpoint on this machine."""
    host = ipaddress.ip_address(endpoint.host.strip("[]"))
    forms = [host.packed, *([bytes(10) + b"\xff\xff" + host.packed] if host.version == 4 else [])]
    wanted, owners = {_as_listed(form, endpoint.port) for form in forms}, set()
    for table in _SOCKET_TABLES:
        with suppress(FileNotFoundError):  # a kernel may have no IPv6
            for line in table.read_text().splitlines()[1:]:
                _, local, _, _, _, _, _, user, _, inode, *_ = line.split()
                if local in wanted and int(inode):  # a closed socket has no inode, and is listed as root's
                    owners.add(int(user))
    return owners


def is_own_user(peer: str, server: ServerAddress) -> bool:
    """Return whether `peer`, as gRPC names it, is certain to run as the server's own user."""
    with suppress(OSError, ValueError):
        if isinstance(server, UnixSocket):  # gRPC does not say who connected, but the socket's mode says who could
            shared = server.path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            return not (shared and server.path.resolve().parent.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH))
        return _owners(TcpAddress.parse(unquote(peer.partition(":")[2]))) == {os.geteuid()}
    return False
