"""What every call passes through: the token, the limit on calls, the status of an error, the log and the metrics.

Only a caller who has the token, or who runs as the server's own user, may see the corpus's code.
"""

import errno
import hmac
import ipaddress
import logging
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from env_service.limits import ServerLimits
from env_service.server.monitoring import CALL_SECONDS, CALLS, LOG
from env_service.transport import ServerAddress, TcpAddress, UnixSocket
from passopt.engines.pool import WorkerKilled
from passopt.errors import CompileFailure, InputError, LimitError, PassoptError
from passopt.supervision import Cancelled, Supervisor, supervised

_OURS = "/passopt."
_HEALTH = "/grpc.health."  # it needs no token, since probes have none
_LONGEST_MESSAGE = 600  # characters; each may take 12 bytes on the wire, and gRPC drops metadata past 8 KiB
_NO_ROOM = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
# The interceptor sets it for each call. It is a function, since the answer takes time and few calls need it.
MAY_SEE_CODE: ContextVar[Callable[[], bool]] = ContextVar("may_see_code", default=lambda: False)


class UnknownEpisode(PassoptError):
    """A request names an episode that has ended, was closed, has expired or never existed."""


class PrivateCorpus(PassoptError):
    """A caller who may not see the corpus has asked to."""


_STATUSES = (
    (PrivateCorpus, grpc.StatusCode.PERMISSION_DENIED),
    (UnknownEpisode, grpc.StatusCode.NOT_FOUND),
    (LimitError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (InputError, grpc.StatusCode.INVALID_ARGUMENT),
    (BaseException, grpc.StatusCode.FAILED_PRECONDITION),
)


def while_wanted(context: grpc.ServicerContext, limits: ServerLimits) -> AbstractContextManager[None]:
    """Run the block's compiles under the server's caps, and raise Cancelled once the client has gone."""
    return supervised(Supervisor(context.is_active, limits.memory_megabytes << 20, limits.file_megabytes << 20))


def _status(error: BaseException, context: grpc.ServicerContext) -> tuple[grpc.StatusCode, str]:
    """Return the status and the message with which an error ends a call."""
    if isinstance(error, Cancelled):
        status = grpc.StatusCode.CANCELLED if context.time_remaining() else grpc.StatusCode.DEADLINE_EXCEEDED
        return status, "the client no longer waits"
    if isinstance(error, OSError):
        return grpc.StatusCode.FAILED_PRECONDITION, f"the server's machine failed it: {error.strerror}"
    if isinstance(cause := error.__cause__, WorkerKilled):
        return grpc.StatusCode.ABORTED, f"{cause}, again and again: try later"
    if isinstance(cause, CompileFailure) and cause.reason in ("memory", "timeout"):
        return grpc.StatusCode.RESOURCE_EXHAUSTED, str(cause)
    if isinstance(cause, CompileFailure) and (
        isinstance(cause.__cause__, OSError) or any(words in str(cause) for words in _NO_ROOM)
    ):
        return grpc.StatusCode.FAILED_PRECONDITION, f"the server's machine failed it: {cause}"
    return next(status for kind, status in _STATUSES if isinstance(error, kind)), str(error)


def _record(method: str, started: float, context: grpc.ServicerContext) -> None:
    seconds, status = time.monotonic() - started, (context.code() or grpc.StatusCode.OK).name
    CALLS.labels(method, status).inc()
    CALL_SECONDS.labels(method).observe(seconds)
    if LOG.isEnabledFor(level := logging.DEBUG if status == "OK" else logging.INFO):
        details = (context.details() or b"").decode(errors="replace")
        facts = {"method": method, "status": status, "seconds": round(seconds, 6), "peer": context.peer()}
        LOG.log(level, "call", extra=facts | ({"details": details} if details else {}))


def _parsed(handler: Any, content: bytes) -> Any:
    try:
        return handler.request_deserializer(content)
    except DecodeError as error:  # gRPC would call it an internal error
        raise InputError("the request is not a valid message of its type") from error


class Interceptor(grpc.ServerInterceptor):  # type: ignore[misc]
    """Wraps every method of both services, which raise passopt's errors and never set a status themselves."""

    def __init__(self, limits: ServerLimits, token: str | None, address: ServerAddress) -> None:
        self._limits, self._address, self._room = limits, address, threading.Semaphore(limits.calls)
        self._authorization = f"Bearer {token}".encode() if token else None
        self._handlers: dict[str, grpc.RpcMethodHandler] = {}

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> grpc.RpcMethodHandler | None:
        path, handler = details.method, continuation(details)
        if handler is None or path.startswith(_HEALTH):
            return handler
        if not self._has_token(details):
            return self._refusal(path.rpartition("/")[2])
        if not path.startswith(_OURS):
            return handler
        if path not in self._handlers:
            self._handlers[path] = self._wrapped(path.rpartition("/")[2], handler)
        return self._handlers[path]

    def _has_token(self, details: Any) -> bool:
        if self._authorization is None:
            return True
        given = dict(details.invocation_metadata).get("authorization", "")
        return hmac.compare_digest(given.encode(errors="replace"), self._authorization)

    def _refusal(self, method: str) -> grpc.RpcMethodHandler:
        def refuse(_: object, context: grpc.ServicerContext) -> None:
            with self._call(method, context):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")

        return grpc.stream_stream_rpc_method_handler(refuse)  # as a stream, its request is never read

    def _wrapped(self, method: str, handler: Any) -> grpc.RpcMethodHandler:
        def answer(content: bytes, context: grpc.ServicerContext) -> Any:
            with self._call(method, context):
                return handler.unary_unary(_parsed(handler, content), context)

        def stream(content: bytes, context: grpc.ServicerContext) -> Iterator[Any]:
            with self._call(method, context):
                yield from handler.unary_stream(_parsed(handler, content), context)

        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, None, handler.response_serializer)
        return grpc.unary_unary_rpc_method_handler(answer, None, handler.response_serializer)

    @contextmanager
    def _call(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        started, has_room = time.monotonic(), self._room.acquire(blocking=False)
        MAY_SEE_CODE.set(lambda: bool(self._authorization) or is_own_user(context.peer(), self._address))
        try:
            if not has_room:
                raise LimitError(f"{self._limits.calls} calls are in progress, which is the limit: try later")
            yield
        except (PassoptError, OSError, Cancelled) as error:
            status, message = _status(error, context)
            context.abort(status, " ".join(message[:_LONGEST_MESSAGE].splitlines()).encode(errors="replace").decode())
        except Exception as error:
            if context.code() is None:  # it did not come from an abort, so it is a fault of ours
                LOG.exception("fault", extra={"method": method})
                context.abort(grpc.StatusCode.INTERNAL, f"an error in passopt ({type(error).__name__}): see its log")
            raise
        finally:
            if has_room:
                self._room.release()
            _record(method, started, context)


def may_see_code() -> bool:
    """Return whether the call in progress may have the corpus's IR and source."""
    return MAY_SEE_CODE.get()()


def check_may_see_code() -> None:
    """Raise PrivateCorpus unless the call in progress may have the corpus's IR and source."""
    if not may_see_code():
        raise PrivateCorpus("the corpus is shown only to the server's own user, unless the server has --token-file")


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
